"""What `lacuna inspect chat FILE` adds if it is given a model: the targets, and what is cut."""

from typing import Any

from data_prep.settings import DataSettings
from data_prep.tasks.base import CHAT, TASKS, Example
from pipeline.resolve.chat import encoder_of
from training.export.importing import read_architecture


def as_tokens(
    result: dict[str, Any],
    text: str,
    examples: list[Example],
    model: str | None,
    data: DataSettings,
) -> tuple[dict[str, Any], str]:
    """The command's `result` and its `text`, with the conversations as a run would have them."""
    if not model:
        return result, f"{text}\nAdd model.init=MODEL to see its template, and what it would cut."
    usual = min(TASKS[CHAT].seq_len, read_architecture(model)[1].positions)
    encoder = encoder_of(model, data.model_copy(update={"seq_len": data.given_seq_len or usual}))
    encoded = encoder.encode(examples)
    first = encoded.conversations[: len(result["rows"])]
    rows = [
        {"messages": example.label, "text": seen, "targets": targets}
        for example, (seen, targets) in zip(
            encoded.examples, map(encoder.shown, first), strict=False
        )
    ]
    counts = {"examples": len(encoded.examples)} | encoded.counts
    left_out = result["left_out"] | {"no_target": counts.pop("left_out")}
    result = result | counts | {"left_out": left_out, "rows": rows}
    return result, f"{text}\n{encoder.describe(encoded)}"
