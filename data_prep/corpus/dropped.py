"""A run's `dropped/` folder: every bad record, and samples of what cleaning dropped or nearly."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from operator import itemgetter
from typing import IO, Any

from data_prep.cleaning import masked
from data_prep.io import ownership, storage
from data_prep.io.secrets import hidden_url
from data_prep.readers.base import Record
from data_prep.readers.text import too_large
from data_prep.settings import DataSettings

SAMPLE = "sample.jsonl"
BAD_RECORDS = "bad-records.jsonl"
BORDERLINE = "borderline.jsonl"
NAMES = (SAMPLE, BAD_RECORDS, BORDERLINE)
FILE = ownership.File(lambda url: storage.read(url, 0, 10) == b'{"file": "')
_SAMPLES_PER_REASON = 20
NEAREST = 3

Entry = dict[str, Any]
"""A `file`, a `line`, a `text`, and a `problem`, a `reason` or the fields of a `Score`."""


class Borderline:
    """Keeps the scored documents that lie nearest to each threshold, on both of its sides."""

    def __init__(self) -> None:
        self._sides = defaultdict[tuple[str, float, bool], list[Entry]](list)

    def add(self, entry: Entry) -> None:
        side = self._sides[entry["name"], entry["threshold"], entry["passes"]]
        side.append(entry)
        side.sort(key=lambda each: abs(each["score"] - each["threshold"]))
        del side[NEAREST:]

    def entries(self) -> list[Entry]:
        """For each threshold, from the lowest score to the highest."""
        found = (entry for side in self._sides.values() for entry in side)
        return sorted(found, key=itemgetter("name", "threshold", "score", "passes"))


def bad_record(file: int, record: Record, data: DataSettings) -> Entry:
    place = {"file": file, "line": record.number, "member": record.member or None}
    too_long = too_large(data.max_record_chars) in str(record.problem)
    return place | {"problem": record.problem, "too_long": too_long, "text": record.text}


@contextmanager
def json_lines(url: str) -> Iterator[Callable[[Entry], None]]:
    """Yield a function that writes a line. If it is never called, no file is made."""
    with ExitStack() as stack:

        @cache
        def file() -> IO[str]:
            path = stack.enter_context(storage.writing(url))
            return stack.enter_context(open(path, "w", encoding="utf-8", errors="backslashreplace"))

        yield lambda entry: print(json.dumps(entry, ensure_ascii=False), file=file())


@contextmanager
def recording(folder: str, data: DataSettings) -> Iterator[Callable[[Entry], None]]:
    """Replace the folder's files. Yields a function that takes the entries, in order."""
    for name in NAMES:
        FILE.remove(storage.join(folder, name))
    samples, borderline = defaultdict(list), Borderline()
    with json_lines(storage.join(folder, BAD_RECORDS)) as write:

        def record(entry: Entry) -> None:
            if "reason" in entry:
                samples[entry["reason"]].append(entry)
            elif "score" in entry:
                borderline.add(entry)
            else:
                write(_shown(entry, data))

        yield record
    with json_lines(storage.join(folder, SAMPLE)) as write:
        for _, found in sorted(samples.items()):
            for entry in found[:: math.ceil(len(found) / _SAMPLES_PER_REASON)]:
                write(_shown(entry, data))
    with json_lines(storage.join(folder, BORDERLINE)) as write:
        for entry in borderline.entries():
            write(_shown(entry, data))


def _shown(entry: Entry, data: DataSettings) -> Entry:
    entry = {key: value for key, value in entry.items() if value is not None}
    entry |= {key: masked(entry[key], data) for key in ("text", "url", "problem") if key in entry}
    return entry | ({"url": hidden_url(entry["url"])} if "url" in entry else {})
