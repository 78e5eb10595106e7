"""Drops documents by their length."""

from typing import Self

from pydantic import Field, model_validator

from data_prep.filters.base import Filter


class Length(Filter):
    min_chars: int = Field(0, ge=0)
    """Drop shorter documents."""
    max_chars: int | None = Field(None, ge=1)
    """Drop longer documents."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.max_chars and self.min_chars > self.max_chars:
            raise ValueError(
                f"data.min_chars={self.min_chars} is above data.max_chars={self.max_chars}, "
                "which would drop every document. Lower it, or raise the other."
            )
        return self

    def reason(self, text: str) -> str | None:
        if len(text) < self.min_chars:
            return "too_short"
        if self.max_chars and len(text) > self.max_chars:
            return "too_long"
        return None
