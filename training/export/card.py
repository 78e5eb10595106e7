"""The model card. It names no path of the user's, since a card is made to be published."""

from training.export.model import TrainedModel
from training.families import FAMILIES

_NO_CLASS = "No `transformers` class holds all of it. `lacuna eval` and `lacuna generate` load it."
_USAGE = """```python
from transformers import {0}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = {0}.from_pretrained(folder)
```"""


def model_card(model: TrainedModel) -> str:
    """The card in Markdown. A run reads its `Steps` row to learn which step `model/` holds."""
    arch, history = model.arch, model.history
    how = f"Fine-tuned for `{arch.head.task}`" if arch.head else "Pretrained"
    if history.had_teacher:
        how += " under a teacher"
    start = "random" if history.started_at_random else "another model's"
    loss = "not measured" if history.held_out_loss is None else f"{history.held_out_loss:.4f}"
    scores = [f"| Bits per byte | {history.bits_per_byte:.4f} |\n"] if history.bits_per_byte else []
    for name, (accuracy, error) in history.benchmarks.items():
        scores.append(f"| Zero-shot accuracy, {name} | {accuracy:.2f} ± {error or 0:.2f} |\n")
    family = FAMILIES[model.family].exporter(arch)
    loader = family.class_of(arch) if arch.head else family.auto_class
    return f"""---
library_name: transformers
tags: [{model.family}, lacuna]
---

# A {model.family} model with {arch.parameters:,} parameters

{how} with Lacuna, from {start} weights. It will repeat what is in its data.

| | |
|---|---|
| Steps | {history.step:,} of {history.steps:,} |
| Batch | {history.batch_size} sequences of {history.seq_len} tokens |
| Tokens seen | {history.tokens_seen:,} |
| Held-out loss | {loss} |
{"".join(scores)}
{_USAGE.format(loader) if loader else _NO_CLASS}
"""
