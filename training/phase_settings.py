"""The entries of `train.phases`."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from data_prep.settings import DataSettings, Settings, Weighted

MAX_BATCH = 1_000_000
_MAX_PHASES = 1000
_SECTIONS = {
    "seq_len": "data",
    "input": "data",
    "batch_size": "train",
    "dropout": "model",
    "rope_base": "model",
}
_EXAMPLE = "[{from_step: 900, seq_len: 512, batch_size: 8}]"


class PhaseSettings(Settings):
    """A key that is null stays as it was before."""

    from_step: int = Field(ge=1)
    seq_len: int | None = Field(None, ge=8, le=1 << 20)
    batch_size: int | None = Field(None, ge=1, le=MAX_BATCH)
    dropout: float | None = Field(None, ge=0, lt=1)
    rope_base: float | None = Field(None, gt=1, le=1e12)
    input: str | list[str | Weighted] | None = None
    weights: list[Annotated[float, Field(gt=0)]] | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if len(self.model_dump(exclude_none=True)) == 1:
            raise ValueError("changes nothing")
        return self

    @property
    def changes_data(self) -> bool:
        return bool(self.seq_len or self.input or self.weights)


def parse_phases(value: Any) -> list[PhaseSettings]:
    """Raises `ValueError`, with a message that goes on from "it"."""
    entries = [value] if isinstance(value, dict) else value or []
    if not isinstance(entries, list) or len(entries) > _MAX_PHASES:
        raise ValueError(f"should be a list of up to {_MAX_PHASES:,}, as in {_EXAMPLE}")
    phases = [_parse(entry, number) for number, entry in enumerate(entries, 1)]
    if any(one.from_step >= other.from_step for one, other in pairwise(phases)):
        raise ValueError("should have a from_step that rises from each phase to the next")
    return phases


def _parse(entry: Any, number: int) -> PhaseSettings:
    if isinstance(entry, PhaseSettings):
        return entry
    if not isinstance(entry, dict):
        raise ValueError(f"should list the keys of each phase, as in {_EXAMPLE}")
    keys = _short_keys(entry)
    unknown = [key for key in keys if key not in PhaseSettings.model_fields]
    if unknown:
        known = ", ".join(PhaseSettings.model_fields)
        raise ValueError(f"has {unknown[0]} in phase {number}. A phase takes {known}")
    try:
        keys["input"] = DataSettings.model_validate({"input": keys.get("input")}).input
        return PhaseSettings.model_validate(keys | {"from_step": _whole(keys.get("from_step"))})
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        about = f"whose {first['loc'][0]}" if first["loc"] else "that"
        raise ValueError(f"has a phase, number {number}, {about} {message}") from None


def _short_keys(entry: dict[str, Any]) -> dict[str, Any]:
    """A phase's keys, which may also be written as in a recipe: `data.seq_len`, or nested."""
    keys = {}
    for key, value in entry.items():
        is_section = key in _SECTIONS.values() and isinstance(value, dict)
        named = {f"{key}.{inner}": v for inner, v in value.items()} if is_section else {key: value}
        for name, inner in named.items():
            section, _, short = str(name).rpartition(".")
            keys[short if _SECTIONS.get(short) == section else name] = inner
    return keys


def _whole(step: Any) -> Any:
    """A step such as `9e5`, spelt out."""
    try:
        return float(step)
    except (TypeError, ValueError):
        return step
