"""The records of one task file, and what the readers of all tasks do with them."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from data_prep.readers import tables
from data_prep.readers.base import Reading, Record
from data_prep.readers.reading import records
from data_prep.settings import DataSettings
from data_prep.streams import batched
from data_prep.task_files.fields import Fields, as_name, get, has, is_blank
from data_prep.tasks.base import TASKS, Example, Head
from data_prep.tasks.labels import sorted_names
from data_prep.tasks.settings import TaskSettings

EMPTY, HEADER, TOTAL, BAD = "empty", "header", "total", "bad"
NO_LABEL = "its label is empty. Mend or remove the record."
CHUNK_RECORDS = 4096
_NESTS = {"data": "item", "paragraphs": "paragraph", "qas": "question"}

Values = dict[str, Any]
"""One record's fields."""
Note = Callable[[str], None]
LabelReader = Callable[[Example], Any]
"""Gives an example's label in its final form, or None if it has no gold label."""


class Entry(NamedTuple):
    """A record from which one example is to be read."""

    place: str
    values: Values


class LeftOut(NamedTuple):
    """A record that gives no example."""

    place: str
    reason: str
    problem: str = ""
    """What is wrong with a `BAD` one."""
    is_counted: bool = True
    """False for a row that only lays a table out. It still has its line among the predictions."""


@dataclass
class TaskFile:
    url: str
    records: list[Record]
    format: str | None
    guessed_encoding: str | None
    later: Iterator[list[Record]]
    """The chunks that follow the `opening`."""
    opening: list[Record]
    """The file's first records, also where `records` are a later part of it."""

    def left_out_as(self, record: Record) -> str | None:
        """The reason, if a table's row is blank, or repeats the header as joined files do."""
        fields = record.fields
        if not fields or not all(isinstance(cell, str) for cell in fields.values()):
            return None
        filled = [(name, cell.strip(' "')) for name, cell in fields.items() if cell.strip()]
        if not filled:
            return EMPTY
        is_header = all(cell == name.strip() and not cell.isdecimal() for name, cell in filled)
        return HEADER if is_header and len(filled) > 1 else None

    def label_names(self, field: str) -> list[str]:
        """The names that the `datasets` library stored for a column's numbers."""
        batch: Any = next((r.stored[0] for r in self.records if r.stored and not r.member), None)
        with suppress(KeyError, TypeError, ValueError, AttributeError):  # it has no such names
            features = json.loads(batch.schema.metadata[b"huggingface"])["info"]["features"]
            by_name = {name.lower(): feature for name, feature in features.items()}
            return _class_names(by_name[field.lower()])
        return []


def _class_names(feature: Any) -> list[str]:
    if isinstance(feature, list):
        return _class_names(feature[0])
    if "feature" in feature:
        return _class_names(feature["feature"])
    return list(map(as_name, feature["names"]))


@dataclass
class Reader:
    """Reads the files of one key. Its methods raise `ValueError` for a single bad record."""

    texts: ClassVar[tuple[str, ...]]
    """The usual names of the text's field."""
    labels: ClassVar[tuple[str, ...]]
    """The usual names of the label's field."""
    reads_lists: ClassVar[bool] = False
    """Whether one example's text and label are lists of the same length."""

    data: DataSettings
    settings: TaskSettings
    is_unlabelled: bool = False
    """Whether only the texts are wanted, a chunk at a time. Any labels are passed over."""
    notes: list[str] = field(default_factory=list)
    """What it decided about the files, to show to the user."""

    @property
    def given_text(self) -> list[str]:
        """The text's field, if the user named it."""
        return [self.data.text_field] if "text_field" in self.data.model_fields_set else []

    @property
    def headers(self) -> tuple[str, ...]:
        """The names by which a table's header is known."""
        return tuple(self.given_text) or self.texts

    def open(self, url: str, **keys: Any) -> TaskFile:
        """`keys` overrule those of `data`."""
        reading = Reading(url, self.data.model_copy(update=keys), names=self.headers)
        chunks = batched(records(reading), CHUNK_RECORDS if self.is_unlabelled else None)
        first, known = next(chunks, []), reading.found
        return TaskFile(url, first, known.get("format"), known.get("guessed"), chunks, first)

    def entries(self, file: TaskFile) -> Iterator[Entry | LeftOut]:
        """The file's records, one for each example.

        A line of plain text is one field, or has numbered fields between its tabs. Where only the
        texts are wanted, a table's row is an entry even if it looks like a header or a total.
        """
        name = next(iter(self.given_text), "text") if self.is_unlabelled else "text"
        last = next((r for r in reversed(file.records) if not file.left_out_as(r)), None)
        for record in file.records:
            place, values = record.place(file.url), record.fields
            line = record.text.removesuffix("\n")
            may_be_total = record is last and file.format == "table" and not self.is_unlabelled
            if record.problem:
                yield LeftOut(place, BAD, record.problem)
            elif not self.is_unlabelled and (reason := file.left_out_as(record)):
                yield LeftOut(place, reason, is_counted=len(values or ()) == 1)
            elif may_be_total and values and tables.is_total([*values.values()]):
                yield LeftOut(place, TOTAL)
            elif values is not None:
                yield from _unnested(Entry(place, values), self.headers)
            elif not line.strip():
                yield LeftOut(place, EMPTY)
            elif self.data.text_field.isdecimal():
                yield Entry(place, {str(n): cell for n, cell in enumerate(line.split("\t"), 1)})
            else:
                yield Entry(place, {name: line})

    def choose_fields(self, fields: Fields) -> None:
        fields.choose("text_field", self.given_text, self.texts)
        fields.choose("label_field", self.data.label_field, self.labels)

    def read(self, entry: Entry, fields: Fields) -> Example | LeftOut:
        """The entry's example, with its raw label."""
        place, values = entry
        try:
            example = self.example(place, values, fields)
            if example is None:
                return LeftOut(place, EMPTY)
            example.id = get(values, "id", get(values, "idx"))
            if "label_field" in fields.chosen:
                example.label = self.raw_label(example, values, fields)
        except ValueError as error:
            return LeftOut(place, BAD, str(error))
        return example

    def example(self, place: str, values: Values, fields: Fields) -> Example | None:
        """The record's texts, without its label. None if they are empty."""
        text = fields.text(values, "text_field")
        second = fields.text(values, "pair_field") if "pair_field" in fields.chosen else None
        return Example(place, text, second) if text else None

    def raw_label(self, example: Example, values: Values, fields: Fields) -> Any:
        """The record's label, as far as it can be read without seeing the others."""
        value = fields.values(values, "label_field")[0]
        if is_blank(value):
            raise ValueError(NO_LABEL)
        return value

    def label_reader(self, examples: Sequence[Example], known: Sequence[str]) -> LabelReader:
        """Decide how to read the raw labels, from all of them and the names that are `known`."""
        return lambda example: example.label

    def head(self, examples: Sequence[Example], names: Sequence[str]) -> Head:
        """What a model needs to learn these examples. `names` are their labels' in order."""
        name = str(self.settings.name)
        labels = (names or sorted_names(examples)) if TASKS[name].has_classes else ()
        return Head(task=name, labels=tuple(labels))

    def shown(self, example: Example, head: Head) -> dict[str, Any]:
        """An example as `lacuna inspect` shows it."""
        asked = {} if example.second is None else {"question": example.second}
        options = {"options": example.options} if example.options else {}
        text = example.words or example.text or example.second
        return {"text": text, **asked, **options, "label": example.label}


def _unnested(entry: Entry, texts: Sequence[str]) -> Iterator[Entry | LeftOut]:
    """The records within one that holds a list of them, as SQuAD's own files do.

    A record that has one of the `texts` fields is an example itself, whatever its `data` holds.
    """
    place, values = entry
    for key, unit in _NESTS.items():
        items = values.get(key)
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            continue
        if key != "qas" and any(has(values, name) for name in texts):
            continue
        if not items:
            yield LeftOut(place, EMPTY)
        outer = {"context": values["context"]} if "context" in values else {}
        for number, item in enumerate(items, 1):
            yield from _unnested(Entry(f"{place}, {unit} {number}", outer | item), texts)
        return
    yield entry
