"""Reads the files of one key: whole with their labels, or in chunks without them.

Fields are chosen once for each file, and labels once for all files.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from data_prep.errors import InputError, as_input_error
from data_prep.readers.base import Record, listing
from data_prep.readers.sources import expand
from data_prep.settings import DataSettings
from data_prep.task_files import chat, classify, questions, tag, writing
from data_prep.task_files.base import BAD, EMPTY, TOTAL, Entry, LeftOut, Note, Reader, TaskFile
from data_prep.task_files.fields import Fields, get
from data_prep.tasks.base import CHAT, EMBED, TASKS, Example, Head, Task
from data_prep.tasks.labels import ASK_FOR_NAMES, Labels, by_number, matched, numbers_to, rename
from data_prep.tasks.settings import TaskSettings

READERS: dict[str, type[Reader]] = {
    "classify": classify.Classify,
    "tag": tag.Tag,
    "qa": questions.QuestionAnswering,
    "choice": questions.Choice,
    "summarize": writing.Summarize,
    "translate": writing.Translate,
    CHAT: chat.Chat,
    EMBED: classify.Embed,
}
_REASONS = {EMPTY: "with an empty text", TOTAL: "row of totals", BAD: "bad record(s)"}


@dataclass
class Dataset:
    """The files that one key names, as they were understood."""

    key: str
    """Where the user named them."""
    task: Task
    reader: Reader
    files: list[str] = field(default_factory=list)
    records: list[Example | LeftOut] = field(default_factory=list)
    fields: dict[str, list[str]] = field(default_factory=dict)
    """The fields that were read for each key of the recipe's `data` section."""
    names: list[str] = field(default_factory=list)
    """The labels in order, if `task.labels` or the files' metadata give them."""

    @property
    def examples(self) -> list[Example]:
        return [record for record in self.records if isinstance(record, Example)]

    @property
    def labelled(self) -> list[Example]:
        return [example for example in self.examples if example.label is not None]

    @property
    def left_out(self) -> list[LeftOut]:
        return [each for each in self.records if isinstance(each, LeftOut) and each.is_counted]

    def first(self, count: int | None) -> list[Example | LeftOut]:
        """The records up to and with the first `count` examples, or all of them."""
        indexes = [n for n, record in enumerate(self.records) if isinstance(record, Example)]
        return self.records[: indexes[count - 1] + 1 if count and count < len(indexes) else None]

    def head(self) -> Head:
        """What a new model needs to learn these examples."""
        return self.reader.head(self.labelled, self.names)

    def match(self, head: Head) -> None:
        """Give the examples a model's labels, where it calls them otherwise than the files do."""
        mapping = matched(self.names, head)
        rename(self.examples, mapping)
        if mapping:
            pairs = [f"{name!r} as {label!r}" for name, label in mapping.items()]
            self.reader.notes.append(f"By their order, it takes {', '.join(pairs[:12])}.")

    def describe(self, wants_labels: bool = True) -> str:
        """The examples' count, their fields, and the records that were left out."""
        examples = self.examples
        files = self.files[0] if len(self.files) == 1 else f"{len(self.files):,} files"
        fields = (f"data.{key}={','.join(names)!r}" for key, names in self.fields.items())
        lines = [f"{self.key}: {len(examples):,} examples in {files}, with {', '.join(fields)}."]
        lines += dict.fromkeys(self.reader.notes)
        for reason, words in _REASONS.items():
            records = [record for record in self.left_out if record.reason == reason]
            if records:
                first = ": ".join(filter(None, [records[0].place, records[0].problem]))
                lines.append(f"Left out {len(records):,} {words}. The first: {first}")
        halves = sum(example.second == "" for example in examples)
        if halves:
            lines.append(f"Kept {halves:,} whose data.pair_field is empty.")
        without = [example for example in examples if example.label is None]
        if wants_labels and "label_field" not in self.fields:
            lines.append("No labels were found. If it has any, set data.label_field.")
        elif wants_labels and without:
            lines.append(
                f"Left out of learning and scores: {len(without):,} without a gold label (-1 or "
                f"-). If that is a class, name it in task.labels. The first: {without[0].place}"
            )
        return "\n  ".join(lines)

    def describe_labels(self, head: Head, examples: Sequence[Example]) -> list[str]:
        lines = [Labels(head).describe(examples)] if head.labels else []
        return [*lines, ASK_FOR_NAMES] if self.task.needs_names and head.is_numbered else lines


def read_dataset(
    pattern: str,
    key: str,
    data: DataSettings,
    settings: TaskSettings,
    note: Note,
    labelled: bool = True,
    head: Head | None = None,
    kind: type[Reader] | None = None,
) -> Dataset:
    """Read all examples. Unless `labelled`, they may lack labels.

    `head` is the model's own. `kind` reads the files in place of the task's reader.
    """
    if head and head.labels:
        settings = settings.model_copy(update={"kind": head.kind})
    task, reader = TASKS[str(settings.name)], (kind or READERS[str(settings.name)])(data, settings)
    has_names = task.has_classes and settings.kind != "regression"
    dataset = Dataset(key, task, reader, names=list(settings.labels) if has_names else [])
    dataset.files = [source.url for source in expand(pattern, key, None, os.devnull, note)]
    for url in dataset.files:
        with as_input_error(url, ValueError):
            dataset.records += _read_file(dataset, url, labelled, has_names)
    _read_labels(dataset, dataset.names or (head.labels if head else ()))
    bad = [record for record in dataset.left_out if record.reason == BAD]
    if bad and (data.on_error == "stop" or not dataset.examples):
        raise InputError(f"{bad[0].place}: {bad[0].problem}")
    if not dataset.examples:
        empty = f", only {len(dataset.records):,} empty record(s)" if dataset.records else ""
        raise InputError(f"{key}: {pattern} holds no example{empty}")
    if labelled and not dataset.labelled:
        raise InputError(f"{key}: no example of {pattern} has a gold label")
    return dataset


def _read_file(dataset: Dataset, url: str, labelled: bool, named: bool) -> list[Example | LeftOut]:
    """The file's examples with their raw labels. If `named`, its metadata may name those."""
    task, reader = dataset.task, dataset.reader
    file = reader.open(url)
    if file.guessed_encoding:
        reader.notes.append(f"Read as {file.guessed_encoding}. If it is not, set data.encoding.")
    entries = list(reader.entries(file))
    records = [entry.values for entry in entries if isinstance(entry, Entry)]
    if not records:
        return [entry for entry in entries if isinstance(entry, LeftOut)]
    fields = Fields(url, records)
    reader.choose_fields(fields)
    if not labelled and not any(map(fields.is_filled, fields.chosen["label_field"])):
        if (given := reader.data.label_field) and not any(map(fields.exists, given)):
            reader.notes.append(f"Warning: {url} has no field {listing(given)}.")
        del fields.chosen["label_field"]
    # Several records that each have lists may also be sentences with their translations.
    may_be_columns = len(records) == 1 or (task.has_classes and "label_field" in fields.chosen)
    if may_be_columns and not reader.reads_lists and all(_is_table(r, fields) for r in records):
        raise InputError(
            f"{url} holds its examples column by column. Write one JSON object for each, as "
            "pandas does with to_json(orient='records', lines=True)."
        )
    for key, names in fields.chosen.items():
        dataset.fields[key] = list(dict.fromkeys([*dataset.fields.get(key, ()), *names]))
    found = [reader.read(e, fields) if isinstance(e, Entry) else e for e in entries]
    label_fields = fields.chosen.get("label_field", [])
    if named and len(label_fields) == 1:
        examples = [each for each in found if isinstance(each, Example)]
        _name_numbers(dataset, examples, file.label_names(label_fields[0]))
    return found


def _is_table(values: dict[str, Any], fields: Fields) -> bool:
    """Whether each of a record's fields is a list or an object, and all are equally long."""
    columns = [get(values, name) for names in fields.chosen.values() for name in names]
    sizes = {len(column) if isinstance(column, list | dict) else 0 for column in columns}
    return len(sizes) == 1 and min(sizes) > 1


def _name_numbers(dataset: Dataset, examples: Sequence[Example], names: list[str]) -> None:
    """Apply the names from a file's metadata, unless `task.labels` gives others."""
    given = dataset.reader.settings.labels
    if names and given and names != given:
        dataset.reader.notes.append(
            f"Warning: task.labels overrules the file's own names for its numbers, "
            f"which are {listing(names)}."
        )
    elif names and len(set(names)) == len(names):
        for example in examples:
            if example.label == "-1":  # as `datasets` writes a missing label
                example.label = None
        rename(examples, dict(zip(numbers_to(len(names)), names, strict=True)))
        dataset.names += [name for name in names if name not in dataset.names]


def _read_labels(dataset: Dataset, known: Sequence[str]) -> None:
    """Replace the raw labels with final ones."""
    if not dataset.labelled:
        return
    read = dataset.reader.label_reader(dataset.labelled, known)
    for index, record in enumerate(dataset.records):
        if isinstance(record, Example) and record.label is not None:
            try:
                record.label = read(record)
            except ValueError as error:
                dataset.records[index] = LeftOut(record.place, BAD, str(error))
    rename(dataset.examples, by_number(dataset.names))


def inspect(dataset: Dataset, rows: int) -> tuple[dict[str, Any], str]:
    """The result of `lacuna inspect TASK FILE`, as JSON and in words."""
    examples = dataset.labelled or dataset.examples
    head = dataset.head() if dataset.labelled else Head(task=str(dataset.reader.settings.name))
    Labels(head).check(examples)
    left_out = dict.fromkeys(_REASONS, 0) | Counter(record.reason for record in dataset.left_out)
    result = {
        "examples": len(examples),
        "labels": list(head.labels),
        "kind": head.kind if head.labels else None,
        "fields": {
            key.removesuffix("_field"): names[0] if len(names) == 1 else names
            for key, names in dataset.fields.items()
        },
        "left_out": left_out | {"no_gold_label": len(dataset.examples) - len(examples)},
        "rows": [dataset.reader.shown(example, head) for example in examples[:rows]],
    }
    return result, "\n".join([dataset.describe(), *dataset.describe_labels(head, examples)])


class Item(NamedTuple):
    values: dict[str, Any]
    """The record's columns, as they are in the file."""
    example: Example | LeftOut
    stored: tuple[Any, int] | None = None
    """The `Record.stored` of a whole row of Parquet."""


def chunks(
    pattern: str, key: str, data: DataSettings, settings: TaskSettings, note: Note
) -> Iterator[list[Item]]:
    """Every record of the files in order, a chunk at a time, so that their size does not matter."""
    reader = READERS[str(settings.name)](data, settings, is_unlabelled=True)
    has_examples = False
    for source in expand(pattern, key, None, os.devnull, note):
        with as_input_error(source.url, ValueError):
            for items in _of_file(reader, source.url, note):
                has_examples |= any(isinstance(item.example, Example) for item in items)
                yield items
    if not has_examples:
        raise InputError(f"{key}: {pattern} holds no example")


def _of_file(reader: Reader, url: str, note: Note) -> Iterator[list[Item]]:
    """The fields are chosen from the file's first chunk."""
    file = reader.open(url)
    if file.guessed_encoding:
        note(f"{url} is read as {file.guessed_encoding}. If it is not, set data.encoding.")
    fields = None
    for part, entries in _parts(reader, file):
        filled = [entry.values for entry in entries if isinstance(entry, Entry)]
        if filled and not fields:
            fields = Fields(url, filled, wants_labels=False)
            reader.choose_fields(fields)
        by_place = {record.place(url): record for record in part}
        yield [_item(reader, entry, fields, by_place.get(entry.place)) for entry in entries]


def _parts(reader: Reader, file: TaskFile) -> Iterator[tuple[list[Record], list[Entry | LeftOut]]]:
    """Chunks of records with their entries. An entry of several records is never cut."""
    part = file.records
    while part:
        following = next(file.later, [])
        if len(following) < len(file.opening):  # too few records may be taken for another layout
            part, following = part + following, []
        entries = list(reader.entries(replace(file, records=part)))
        if following and entries:
            # The last entry waits for the next chunk. A nested one's place extends its record's.
            starts = [f"{record.place(file.url)}," for record in part]
            last = next(n for n, at in enumerate(starts) if f"{entries[-1].place},".startswith(at))
            entries = [each for each in entries if not f"{each.place},".startswith(starts[last])]
            part, following = part[:last], part[last:] + following
        yield part, entries
        part = following


def _item(
    reader: Reader, entry: Entry | LeftOut, fields: Fields | None, record: Record | None
) -> Item:
    if isinstance(entry, Entry):
        assert fields
        values, found = entry.values, reader.read(entry, fields)
    else:
        values, found = record.fields or {} if record else {}, entry
    if isinstance(found, LeftOut) and found.reason == BAD and reader.data.on_error == "stop":
        raise InputError(f"{found.place}: {found.problem}")
    return Item(values, found, record.stored if record and record.fields is values else None)
