"""The JSON Lines file of predictions that `eval --predictions` and a fine-tuning run write."""

import json
import posixpath
from typing import Any

from data_prep.io import ownership, storage

_DETAILS = ({"probabilities"}, {"words"}, {"index", "option"}, {"start"})
"""The fields that stand beside `prediction`, for each task that has any."""


def _is_from_an_earlier_release(url: str) -> bool:
    """Those left no receipt, so the file must be exactly as they would have written it."""
    if not ownership.is_json_lines_with(url, "prediction"):
        return False
    content = storage.read(url)
    try:
        records = list(map(json.loads, content.splitlines()))
        details = [record.keys() - {"id", "prediction"} for record in records]
    except (ValueError, AttributeError):
        return False
    scores = storage.join(posixpath.dirname(storage.absolute(url)), "scores.json")
    in_a_run = url.endswith("/predictions.jsonl") and ownership.is_json_with(scores, "cut")
    known = (*_DETAILS, set()) if in_a_run else _DETAILS
    return all(each in known for each in details) and content == _serialised(records)


FILE = ownership.File(_is_from_an_earlier_release, has_receipt=True)


def write(url: str, records: list[dict[str, Any]]) -> None:
    FILE.write(url, _serialised(records))


def _serialised(records: list[dict[str, Any]]) -> bytes:
    lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    return "".join(lines).encode(errors="backslashreplace")
