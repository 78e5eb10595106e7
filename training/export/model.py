"""A trained model as every export is given it, and its card, which names no path of the user's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, PositiveInt

from training.export.usage import Origin
from training.families import family_of
from training.families.weight_mapping import ReadWeight
from training.model.architecture import Architecture

ROWS_VERSION = 1


class BenchmarkScore(NamedTuple):
    accuracy: float
    stderr: float | None
    shots: int | None
    own_prompt: bool | None

    def title(self, name: str) -> str:
        own = ", with a prompt of its own" if self.own_prompt else ""
        return f"{self.shots or 'Zero'}-shot accuracy, {name}{own}"


class History(NamedTuple):
    """How a model was trained, for its card."""

    step: int
    steps: int
    batch_size: int
    seq_len: int
    tokens_seen: int
    held_out_loss: float | None
    started_at_random: bool
    had_teacher: bool
    bits_per_byte: float | None = None
    benchmarks: Mapping[str, BenchmarkScore] = {}
    scores: Mapping[str, Any] = {}
    """A task's, on its validation examples."""
    mean_of: Sequence[int] = ()
    """The steps whose weights were averaged, if there were several."""
    task: str | None = None


class TrainedRows(BaseModel):
    """The rows that a model was trained on. Its config holds this, so it is scored as its run."""

    version: int = ROWS_VERSION
    seq_len: PositiveInt
    """The longest in its own run."""
    trained_len: PositiveInt
    """The longest in that run or in the training of the model that the run continued."""
    positions: PositiveInt
    """The longest that it can take."""
    mask_documents: bool
    objective: dict[str, Any]
    """The recipe's keys, without `noiser`: a model names no code."""


@dataclass(frozen=True)
class TrainedModel:
    family: str
    trained_as: str
    """The family whose objective it was trained with, which says how to use it."""
    arch: Architecture
    weight: ReadWeight
    """Reads one weight by its name, so that a large model need not be held whole."""
    tokenizer: str
    """The URL of the run's tokenizer folder."""
    history: History
    task_settings: dict[str, Any] | None = None
    """The lengths with which a fine-tuned model's examples were encoded."""
    generation: dict[str, Any] | None = None
    """The search settings of a model that was fine-tuned to write."""
    usage: dict[str, Any] = field(default_factory=dict)
    """How the model that it began from is used, and whose it is: see `usage.py`."""
    rows: TrainedRows | None = None
    is_made_by_muon: bool = False

    @property
    def chats(self) -> bool:
        return "chat_template" in self.usage and not self.arch.encoder_layers

    @property
    def input_len(self) -> int:
        """The length at which its tokenizer cuts a text, which for a task is that of `predict`."""
        if not self.task_settings:
            pooled = self.usage.get("embedder", {}).get("length") if self.arch.embeds else None
            return min(pooled or self.arch.length, self.arch.length)
        if self.generation and not self.arch.encoder_layers:  # the target shares the row
            return self.task_settings["seq_len"] - self.generation["max_new_tokens"]
        return self.task_settings["seq_len"]


_NO_CLASS = "No `transformers` class holds all of it. `lacuna eval` and `lacuna generate` load it."
_USAGE = """```python
from transformers import {0}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder{1})
model = {0}.from_pretrained(folder{1})
{2}```"""
_CHAT_USAGE = """messages = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
written = model.generate(**inputs, max_new_tokens=100)[0, inputs["input_ids"].shape[1] :]
answer = tokenizer.decode(written, skip_special_tokens=True)
"""
_EMBEDDER_USAGE = """```python
from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer(folder).encode(["A text."])
```"""
_HUB_TASKS = {
    "classify": "text-classification",
    "tag": "token-classification",
    "qa": "question-answering",
    "choice": "multiple-choice",
    "summarize": "summarization",
    "translate": "translation",
    "embed": "sentence-similarity",
}
_COUNTS = ("examples", "targets", "cut", "left_out", "one_answer")


def model_card(model: TrainedModel) -> str:
    arch, history = model.arch, model.history
    origin = Origin(**model.usage.get("origin", {}))
    task = arch.head.task if arch.head else history.task
    how = f"Fine-tuned for `{task}`" if task else "Pretrained"
    if history.had_teacher:
        how += " under a teacher"
    start = "random" if history.started_at_random else "another model's"
    metadata = yaml.safe_dump(_metadata(model, origin), sort_keys=False, allow_unicode=True)
    rows = "".join(f"| {title} | {value} |\n" for title, value in _rows(model, origin))
    return f"""---
{metadata}---

# A {model.family} model with {arch.parameters_in_words}

{how} with Lacuna, from {start} weights. It will repeat what is in its data.

| | |
|---|---|
{rows}
{_usage(model)}
"""


def _metadata(model: TrainedModel, origin: Origin) -> dict[str, Any]:
    """The fields by which the Hub files and shows a model."""
    head, history = model.arch.head, model.history
    library = "sentence-transformers" if model.arch.embeds else "transformers"
    metadata: dict[str, Any] = {"library_name": library, "tags": [model.family, "lacuna"]}
    metadata |= {k: v for k, v in origin._asdict().items() if v and k != "license_text"}
    if model.chats:
        metadata["tags"].append("conversational")
        metadata["pipeline_tag"] = "text-generation"
    if not head:
        return metadata
    metadata["pipeline_tag"] = _HUB_TASKS[head.task]
    if head.labels:
        metadata["labels"] = list(head.labels)
    metrics = [{"type": name, "value": round(score, 4)} for name, score in _scores(model).items()]
    if metrics:
        examples = f"{history.scores['examples']:,} held-out examples"
        result = {
            "task": {"type": _HUB_TASKS[head.task]},
            "dataset": {"name": examples, "type": "custom"},
            "metrics": metrics,
        }
        metadata["model-index"] = [{"name": f"{model.family}-{head.task}", "results": [result]}]
    return metadata


def _scores(model: TrainedModel) -> dict[str, float]:
    return {
        name: score
        for name, score in model.history.scores.items()
        if score is not None and name not in _COUNTS and not name.startswith("majority_")
    }


def _rows(model: TrainedModel, origin: Origin) -> Iterator[tuple[str, str]]:
    history = model.history
    loss = history.held_out_loss
    yield "Steps", f"{history.step:,} of {history.steps:,}"
    if history.mean_of:
        yield "Weights", f"The mean of steps {', '.join(map(str, history.mean_of))}"
    if model.arch.experts:
        yield "Experts", f"{model.arch.active_experts} of {model.arch.experts} in each layer"
    yield "Batch", f"{history.batch_size} sequences of {history.seq_len} tokens"
    yield "Tokens seen", f"{history.tokens_seen:,}"
    title = "Held-out distillation loss" if history.had_teacher else "Held-out loss"
    if history.had_teacher or "loss" not in history.scores:
        yield title, "not measured" if loss is None else f"{loss:.4f}"
    if history.bits_per_byte:
        yield "Bits per byte", f"{history.bits_per_byte:.4f}"
    for name, each in history.benchmarks.items():
        yield each.title(name), f"{each.accuracy:.2f} ± {each.stderr or 0:.2f}"
    for name, score in _scores(model).items():
        baseline = history.scores.get(f"majority_{name}")
        beside = "" if baseline is None else f" (majority baseline {baseline:.2f})"
        yield f"Held-out {name}", f"{score:.2f}{beside}"
    if model.arch.head and model.arch.head.labels:
        yield "Labels", ", ".join(map(_as_text, model.arch.head.labels))
    if origin.base_model:
        yield "Base model", _as_text(origin.base_model)
    license = origin.license_name or origin.license
    if license:
        names = [license] if isinstance(license, str) else license
        yield "The base model's licence", _as_text(", ".join(names))


def _as_text(text: str) -> str:
    """A user's text for a cell of a table, in which no character means anything to Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", " ".join(text.split()))


def _usage(model: TrainedModel) -> str:
    arch = model.arch
    if arch.embeds:
        return _EMBEDDER_USAGE
    family = family_of(model.family).exporter(arch)
    loader = family.loader_of(arch)
    options = ", trust_remote_code=True" * bool(family.exported_code(arch))
    return _USAGE.format(loader, options, _CHAT_USAGE * model.chats) if loader else _NO_CLASS
