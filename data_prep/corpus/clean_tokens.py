"""A run's `tokens/` folder: the cleaned corpus, tokenized, before any objective has shaped it.

It is stored in pieces. A piece's `.tokens` is raw little-endian uint32; the top bit marks a token
that starts a sentence, and the next one a token that starts a word.
"""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from data_prep.errors import InputError, as_input_error
from data_prep.io import ownership, storage
from data_prep.steps import has_work_files

KEPT, BAD, MIX = "kept", "bad_record", "mix"

Account = tuple[int, str, int, int]
"""The number of a file or an entry, an outcome, and the documents and tokens that had it."""
VERSION = 3
NAME = "index.json"
FILES = "files.jsonl"
FOLDER = ownership.Folder(
    rf"index\.json|files\.jsonl|{ownership.WORK_FILES}|"
    r"\d{6}-\d{5,}(-unfiltered)?\.(tokens|documents|copies)",
    lambda url: (
        ownership.is_json_with(f"{url}/{NAME}", "version", "key", "pieces") or has_work_files(url)
    ),
    NAME,
)
UNLIKE = 3
"""The verdict on a document that `data.like` drops. 1 and 2 are those on duplicates."""
TOKEN = np.dtype("<u4")
SENTENCE = np.uint32(1 << 31)
WORD = np.uint32(1 << 30)
DOCUMENT = np.dtype([("hash", "<u8"), ("number", "<u8"), ("tokens", "<u4"), ("file", "<u4")])


class CorpusStats:
    def __init__(self, rows: Iterable[Account] = ()) -> None:
        self._counts: dict[int, dict[str, list[int]]] = {}
        for row in rows:
            self.add(*row)

    def add(self, file: int, outcome: str, documents: int, tokens: int) -> None:
        counts = self._counts.setdefault(file, {}).setdefault(outcome, [0, 0])
        counts[0] += documents
        counts[1] += tokens

    def drop(self, file: int, reason: str, documents: int, tokens: int) -> None:
        """Move to `reason` what an earlier step has counted as kept."""
        self.add(file, KEPT, -documents, -tokens)
        self.add(file, reason, documents, tokens)

    def of(self, file: int) -> list[tuple[str, int, int]]:
        """Each outcome of one file, with its documents and tokens."""
        outcomes = sorted(self._counts.get(file, {}).items())
        return [(name, documents, tokens) for name, (documents, tokens) in outcomes]

    def rows(self) -> list[Account]:
        return [(file, *account) for file in sorted(self._counts) for account in self.of(file)]

    def summary(self, *files: int) -> dict[str, Any]:
        """For these files, the counts of what was `read`, `kept`, and `dropped` for each reason."""
        totals = {name: {"documents": 0, "tokens": 0} for name in ("read", KEPT)}
        for outcome, documents, tokens in sorted(row for file in files for row in self.of(file)):
            for name in ("read", outcome):
                counts = totals.setdefault(name, {"documents": 0, "tokens": 0})
                counts["documents"] += documents
                counts["tokens"] += tokens
        return {"read": totals.pop("read"), KEPT: totals.pop(KEPT), "dropped": totals}


@dataclass(frozen=True)
class Index:
    """`index.json`, which is written last. Its field names are its format."""

    key: str
    """The cache key of all that the tokens were made from."""
    size: int
    """The bytes of the corpus's files."""
    entries: list[tuple[int, int]]
    """The first file of each run of files from one entry of `data.input`, with that entry."""
    paths: list[str]
    weights: list[float] | None
    pieces: dict[str, int]
    """The number of documents that are stored in each piece."""
    sentences: bool
    """Whether sentences are marked. If not, the tokenizer is lossless, so they can be later."""
    sifted: bool
    """Whether each piece has a `.copies` file, with a byte that is not 0 for each duplicate."""
    accounts: list[Account]
    """By entry. Those by file are stored apart, as every worker loads this."""
    unfiltered: float = 0
    """The share of the documents that are also stored without filters, to be held out."""
    chosen: bool = False
    """Whether `data.like` has left its verdicts in such a `.copies` file."""
    held_apart: bool = False
    """Whether each entry may hold out text of its own. Runs on older tokens have learnt it."""

    def entries_of(self, files: np.ndarray) -> np.ndarray:
        firsts, entries = np.array(self.entries).T
        return entries[firsts.searchsorted(files, "right") - 1]

    def save(self, folder: str) -> None:
        storage.write_json(storage.join(folder, NAME), {"version": VERSION, **asdict(self)})

    @classmethod
    def find(cls, folder: str) -> "Index | None":
        url = storage.join(folder, NAME)
        if not storage.exists(url):
            return None
        stored = storage.read_json(url, newest=VERSION)
        with as_input_error(f"{url} is damaged", KeyError, TypeError):
            return cls(**(_from_version_1(stored) if stored.pop("version") == 1 else stored))


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """That version lists the files itself, and has their accounts."""
    files = stored.pop("files")
    totals = CorpusStats((files[row[0]]["entry"], *row[1:]) for row in stored["accounts"])
    return stored | {
        "size": sum(file["size"] for file in files),
        "entries": [(number, file["entry"]) for number, file in enumerate(files)],
        "accounts": totals.rows(),
    }


def read_files(folder: str) -> Iterator[dict[str, Any]]:
    """Each file's `url`, `size`, `entry` and `accounts`, and how it was read."""
    stored, url = storage.read_json(storage.join(folder, NAME)), storage.join(folder, FILES)
    if stored["version"] == 1:
        stats = CorpusStats(stored["accounts"])
        return (file | {"accounts": stats.of(n)} for n, file in enumerate(stored["files"]))
    if not storage.exists(url):
        raise InputError(f"{url} is missing. Delete {folder} and prepare its run again.")
    return storage.read_json_lines(url)


@lru_cache(1)
def index_of(folder: str, key: str) -> Index:
    index = Index.find(folder)
    if not index or index.key != key:
        raise InputError(f"{folder} has changed while it was being read")
    return index


def write_piece(folder: str, name: str, documents: np.ndarray, tokens: np.ndarray) -> None:
    storage.write(f"{folder}/{name}.tokens", tokens.astype(TOKEN, copy=False).tobytes())
    checksum = np.array([zlib.crc32(tokens.data), zlib.crc32(documents.data)], "<u4")
    storage.write(f"{folder}/{name}.documents", checksum.tobytes() + documents.tobytes())


def _checked(folder: str, name: str, kind: str) -> bytes:
    """A piece's `tokens` or `documents`, if they match the checksums that start the latter."""
    url = f"{folder}/{name}.{kind}"
    with suppress(FileNotFoundError):
        described = storage.read(f"{folder}/{name}.documents")
        content = storage.read(url) if kind == "tokens" else described[8:]
        checksum = described[:4] if kind == "tokens" else described[4:8]
        if zlib.crc32(content).to_bytes(4, "little") == checksum:
            return content
    raise InputError(f"{url} is missing or damaged. Delete {folder} and prepare its run again.")


def read_tokens(folder: str, name: str) -> np.ndarray:
    return np.frombuffer(_checked(folder, name, "tokens"), TOKEN)


def read_documents(folder: str, name: str) -> np.ndarray:
    return np.frombuffer(_checked(folder, name, "documents"), DOCUMENT)


def starts_of(documents: np.ndarray) -> np.ndarray:
    """The position of each document's first token in its piece."""
    return documents["tokens"].cumsum(dtype=np.int64) - documents["tokens"]


def read_kept(folder: str, name: str, index: Index) -> np.ndarray:
    """For each of a piece's documents, whether it is kept: no duplicate, and not `UNLIKE`."""
    if not (index.sifted or index.chosen):
        return np.ones(index.pieces[name], bool)
    return read_verdicts(folder, name) == 0


def read_verdicts(folder: str, name: str) -> np.ndarray:
    return np.frombuffer(storage.read(f"{folder}/{name}.copies"), np.uint8)
