"""Drops records that have no text."""

from data_prep.filters.base import Filter

_MISSING = {"NaN", "nan", "<NA>", "#N/A", "NULL", "\\N"}
"""What pandas, spreadsheets and databases write for a missing value."""


class Empty(Filter):
    def reason(self, text: str) -> str | None:
        return "empty" if is_blank(text) else None


def is_blank(text: str) -> bool:
    """Whether a text is empty, all white space, or the mark of a missing value."""
    return not text or text.isspace() or (len(text) < 8 and text.strip() in _MISSING)
