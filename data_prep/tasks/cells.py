"""The values of a record's fields, read alike from JSON, Parquet and a table's cells.

These functions raise `ValueError` for a value that does not fit.
"""

import ast
import json
import re
import unicodedata
from functools import lru_cache
from typing import Any

from data_prep.filters import empty

_PRINTED = re.compile(r"\[.*\]|\{.*\}|array\(\[.*\)", re.DOTALL)
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|,\s*dtype=[^)]*|[-+\w.]+\(?|\S""")


def is_blank(value: Any) -> bool:
    """Whether a value is missing, in any of the ways in which pandas and spreadsheets write it."""
    if isinstance(value, str):
        return empty.is_blank(value)
    return value is None or value != value


def as_text(value: Any, field: str) -> str:
    """A list of paragraphs is joined by line breaks."""
    if isinstance(value, str):
        return value
    if is_text_list(value):
        return "\n".join(value)
    if type(value) not in (int, float):
        shown = json.dumps(value, default=str)[:40]
        raise ValueError(f"the field for {field!r} holds {shown}, which is no text")
    return str(value)


def is_text_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def as_name(value: Any) -> str:
    """A label's name: 1, 1.0 and "1.0" are all "1"."""
    return _normalised(str(value) if isinstance(value, bool) else as_text(value, "label"))


@lru_cache(maxsize=4096)
def _normalised(name: str) -> str:
    if name.lower() in ("true", "false"):
        return name.lower()
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", unicodedata.normalize("NFC", name.strip()))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parsed(value: Any) -> Any:
    """The list or object in a cell, as JSON, Python or NumPy prints it; else the value itself."""
    if isinstance(value, str) and _PRINTED.fullmatch(value.strip()):
        for parse in (json.loads, _literal):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _literal(text: str) -> Any:
    """NumPy leaves out the commas, without which Python would glue the strings into one."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if token.startswith(",") and token != ",":  # an array's dtype
            continue
        if tokens and tokens[-1] not in "[({,:" and token not in "])},:":
            tokens.append(",")
        is_wrapper = re.fullmatch(r"(array|list|np\.\w+)\(", token)
        tokens.append("(" if is_wrapper else token)
    return ast.literal_eval(" ".join(tokens))
