"""Makes documents of the conversations that a corpus's file holds."""

import json
from collections.abc import Iterator
from itertools import islice

from data_prep.errors import InputError
from data_prep.readers import formats, text
from data_prep.readers.base import NoTextError, Reading, Record
from data_prep.readers.conversations import CONTEXTS, PROMPTS, TURNS, messages_in
from data_prep.readers.reading import Span, records
from data_prep.settings import DataSettings

_HEADERS = (*TURNS, *PROMPTS, *CONTEXTS)
_FORMATS = ("jsonl", "json", "parquet", "arrow", "table")


def may_be_one(url: str, data: DataSettings) -> bool:
    """By its name and by the keys, which must ask for nothing else."""
    return data.text_field == "text" and data.format != "tokens" and formats.named(url) in _FORMATS


def is_one(url: str, data: DataSettings) -> bool:
    """Whether a file's first record is a conversation, and lacks the field for a text."""
    try:
        if not any(first.problem for first in islice(records(Reading(url, data)), 1)):
            return False
    except NoTextError:
        pass
    except InputError:  # whoever reads the file says so
        return False
    try:
        first = next(records(Reading(url, data, names=_HEADERS)), None)
        fields = (first.fields if first else None) or {}
        return data.text_field not in map(str.lower, fields) and bool(messages_in(fields))
    except InputError:
        return False
    except ValueError:  # it has the fields of one
        return True


def documents(reading: Reading, span: Span) -> Iterator[Record]:
    """Each with its `messages`, and with what they say as its text."""
    reading.names = _HEADERS
    for record in records(reading, span):
        reading.found.update(field="", kind="conversations")  # in place of what its reader says
        try:
            yield record if record.problem else _document(record, reading.data.max_record_chars)
        except ValueError as error:
            problem = str(error).removesuffix(".") + "."
            yield record._replace(text=json.dumps(record.fields, default=str), problem=problem)


def _document(record: Record, limit: int) -> Record:
    fields = record.fields or {}
    if all(value in (None, "") for value in fields.values()):
        return record
    messages = messages_in(fields)
    if not messages:
        raise ValueError("it is no conversation, as the file's first record is")
    said = "\n\n".join(message["content"] for message in messages)
    if len(said) > limit:
        raise ValueError(text.too_large(limit))
    return record._replace(text=said, messages=messages)
