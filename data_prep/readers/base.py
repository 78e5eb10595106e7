"""What every reader is given, and what it yields."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from data_prep.errors import InputError
from data_prep.io.secrets import hidden_url
from data_prep.readers.conversations import ANSWERS, TURNS, Messages
from data_prep.settings import DataSettings

if TYPE_CHECKING:
    from data_prep.tokenizer.decoder import Decoder

HEAD_BYTES = 1 << 20
"""A file's format, encoding and separator are found from this much of its start."""

IDS = "input_ids"

Stream = io.BufferedReader


class Record(NamedTuple):
    """A line, row or object of a file."""

    number: int
    text: str
    problem: str | None = None
    """Why it is no document. `text` is then the record as it stands in the file."""
    unit: str = "line"
    """What `number` counts."""
    member: str = ""
    """Its file within an archive."""
    fields: dict[str, Any] | None = None
    """All of its fields, if the reading has `names` and the file is not plain text."""
    url: str | None = None
    """The address of the page that it is from."""
    language: str | None = None
    """Its main language, if a crawl has labelled it."""
    stored: tuple[Any, int] | None = None
    """With the `fields` of Parquet or Arrow: the batch with their types, and its index there."""
    ids: Any = None
    """With `data.format=tokens`: an array of the ids that its text stands for."""
    messages: Messages | None = None
    """Those of a conversation, whose text is what they say."""

    def place(self, url: str) -> str:
        """Where it stands, for a message."""
        return ", ".join(filter(None, [hidden_url(url), self.member, f"{self.unit} {self.number}"]))


class NoTextError(InputError):
    """A table or an archive is sound, but holds nothing that is named as text."""


class NoIdsError(NoTextError):
    """A file is read as `data.format=tokens`, and is of a kind that holds no ids."""


@dataclass
class Reading:
    """One pass over a file, and what it found out."""

    url: str
    data: DataSettings
    decoder: "Decoder | None" = None
    """That of the run's tokenizer, which `data.format=tokens` needs."""
    everything: bool = False
    """Yield every string of every record, and not only the text field."""
    found: dict[str, Any] = field(default_factory=dict)
    """For the manifest: `format`, `encoding`, `guessed` (the same, if it was detected), `field`
    or `unit`, `separator`, `totals` (rows left out), an archive's members `left_out`, and the
    `kind` of its records if they are conversations."""
    lines: int = 0
    is_at_start: bool = True
    """False for a later part of a large file."""
    names: tuple[str, ...] = ()
    """For a task's file: the names that a header may have. With any, records come with their
    `fields`, and plain text comes line by line."""
    position: Callable[[], int] = int
    """Gives the number of unpacked bytes that have been read so far."""

    @property
    def reads_ids(self) -> bool:
        return self.data.format == "tokens"

    @property
    def wanted(self) -> str:
        """The field or column that holds a document."""
        is_unset = self.reads_ids and self.data.text_field == "text"
        return IDS if is_unset else self.data.text_field

    @property
    def tokenizer(self) -> "Decoder":
        if not self.decoder:
            raise InputError(
                "data.format=tokens is for a corpus, and needs the tokenizer that made its ids. "
                "Name that in tokenizer.path or model.init."
            )
        return self.decoder

    def leave_out(self, member: str, count: int = 1) -> None:
        """Count members of an archive that are not read, and keep the first one's name."""
        before, first = self.found.get("left_out", (0, member))
        self.found["left_out"] = before + count, first


def find_name(wanted: str, names: list[str]) -> int | None:
    """The index of a field. Letter case and outer spaces count only to tell two names apart."""
    loose = [i for i, name in enumerate(names) if name.strip().casefold() == wanted.casefold()]
    exact = [i for i, name in enumerate(names) if name == wanted]
    if len(exact or loose) > 1:
        raise ValueError(f"more than one field is named {wanted!r}. Rename the others.")
    return next(iter(exact or loose), None)


def listing(names: list[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(repr(name[:30]) for name in names[:12]) or "none"


def way_out(names: list[str]) -> str:
    """What to do about a record that has these fields, and lacks the wanted one."""
    if not {*TURNS, *ANSWERS}.isdisjoint(names):
        return "Set data.text_field, or give conversations an entry of their own in data.input."
    return f"Set data.text_field{', or data.format=tokens for its ids' if IDS in names else ''}."


def is_unicode(text: str) -> bool:
    """Whether it has no lone surrogate, as undecodable bytes and broken escapes leave."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
