"""The examples of a task's files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby

from data_prep.errors import InputError
from data_prep.readers import formats
from data_prep.readers.base import NoTextError, Reading, Record
from data_prep.readers.reading import records
from data_prep.readers.sources import expand
from data_prep.settings import DataSettings
from data_prep.tasks.fields import Example, Fields
from data_prep.tasks.settings import TaskSettings

_COLUMNS = re.compile(r"[ \t]+")


def read_examples(
    pattern: str,
    key: str,
    data: DataSettings,
    task: TaskSettings,
    note: Callable[[str], None],
    labelled: bool = True,
) -> list[Example]:
    """`key` says where the user named the files."""
    fields, examples, problems = Fields(data, task, labelled), [], []
    for source in expand(pattern, key, None, os.devnull, note):
        for found in _read(source.url, fields):
            if isinstance(found, Example):
                examples.append(found)
            elif data.on_error == "skip":
                problems.append(found)
            else:
                raise InputError(found)
    if not examples:
        raise InputError(problems[0] if problems else f"{key}: {pattern} holds no example")
    if problems:
        note(f"Skipped {len(problems):,} bad record(s) of {key}. The first: {problems[0]}")
    return examples


def _read(url: str, fields: Fields) -> Iterator[Example | str]:
    """Each example, or what is wrong with a record."""
    first, rest = _opened(url, fields)
    if fields.task.name == "tag" and first and first.fields is None and not first.problem:
        yield from _conll(url, chain([first], rest), fields)
        return
    for record in chain(filter(None, [first]), rest):
        if record.problem:
            yield f"{record.place(url)}: {record.problem}"
        elif record.fields is not None or record.text.strip():
            line = record.text.removesuffix("\n")
            cells = {str(number): cell for number, cell in enumerate(line.split("\t"), 1)}
            plain = cells if fields.data.text_field.isdecimal() else {"text": line}
            try:
                named = plain if record.fields is None else record.fields
                yield from fields.examples(named, record.place(url))
            except ValueError as error:
                yield str(error)


def _opened(url: str, fields: Fields) -> tuple[Record | None, Iterator[Record]]:
    def start(data: DataSettings) -> tuple[Record | None, Iterator[Record]]:
        rest = records(Reading(url, data, names=fields.headers))
        return next(rest, None), rest

    data, tags = fields.data, fields.task.name == "tag"
    as_lines = data.model_copy(update={"format": "text"})
    try:
        first, rest = start(as_lines if tags and data.text_field.isdecimal() else data)
    except NoTextError:
        if not (tags and formats.extension(url) in (".tsv", ".tab")):
            raise
        first, rest = start(as_lines)  # CoNLL, under a table's name
    return first, rest


def _conll(url: str, lines: Iterable[Record], fields: Fields) -> Iterator[Example | str]:
    """A word on each line, first unless a key says otherwise, with its tag last."""
    data, universal = fields.data, formats.extension(url) == ".conllu"
    word = int(data.text_field) - 1 if data.text_field.isdecimal() else 1 * universal
    given = [int(name) - 1 for name in data.label_field if name.isdecimal()]
    tag = given[0] if given else 3 if universal else -1
    for is_blank, group in groupby(lines, lambda line: not (line.problem or line.text.strip())):
        sentence = [] if is_blank else [line for line in group if not _is_remark(line, universal)]
        if not sentence:
            continue
        texts = [line.text.strip(" \t\n") for line in sentence]
        rows = [text.split("\t") if "\t" in text else _COLUMNS.split(text) for text in texts]
        tagged = fields.labelled or len(rows[0]) > max(word + 1, tag)
        width = max(*map(len, rows), word + 1, *[2, tag + 1] * tagged)
        for line, row in zip(sentence, rows, strict=True):
            if line.problem or len(row) < width:
                problem = line.problem or f"it has {len(row)} column(s), and needs {width}"
                yield f"{line.place(url)}: {problem}"
                break
        else:
            words, tags = ([row[column].strip() for row in rows] for column in (word, tag * tagged))
            label = tags if tagged else None
            yield Example(sentence[0].place(url), " ".join(words), words=words, label=label)


def _is_remark(line: Record, universal: bool) -> bool:
    """A document's mark, a comment, or CoNLL-U's line for several words. `#` may be a word."""
    pattern = r"-DOCSTART-|# *\S+ *=|# newdoc|# newpar" + r"|#|\d+[-.]\d+\t" * universal
    return not line.problem and bool(re.match(pattern, line.text))
