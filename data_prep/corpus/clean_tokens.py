"""A run's `tokens/` folder: the cleaned corpus, tokenized, before any objective has shaped it.

It is stored in pieces. A piece's `.tokens` is raw little-endian uint32; the top bit marks a token
that starts a sentence, and the next one a token that starts a word.
"""

import zlib
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from data_prep.corpus.stats import Row
from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.steps import has_work_files

VERSION = 1
NAME = "index.json"
FOLDER = ownership.Folder(
    rf"index\.json|\d{{6}}-\d{{5,}}\.(tokens|documents|copies)|{ownership.WORK_FILES}",
    lambda url: (
        ownership.is_json_with(f"{url}/{NAME}", "version", "key", "pieces") or has_work_files(url)
    ),
    NAME,
)
TOKEN = np.dtype("<u4")
SENTENCE, WORD = np.uint32(1 << 31), np.uint32(1 << 30)
DOCUMENT = np.dtype([("hash", "<u8"), ("number", "<u8"), ("tokens", "<u4"), ("file", "<u4")])


@dataclass(frozen=True)
class Index:
    key: str
    """Names all that it was made from."""
    files: list[dict[str, Any]]
    """Each one's `url`, `size` and `entry` of `data.input`, and how it was read."""
    paths: list[str]
    weights: list[float] | None
    pieces: dict[str, int]
    """The number of documents that are stored in each."""
    sentences: bool
    """Whether they are marked. If not, the tokenizer is lossless, and they can be later."""
    sifted: bool
    """Whether each piece has a `.copies` file, with a byte that is not 0 for each dropped one."""
    accounts: list[Row]

    def save(self, folder: str) -> None:
        storage.write_json(storage.join(folder, NAME), {"version": VERSION, **asdict(self)})

    @classmethod
    def find(cls, folder: str) -> "Index | None":
        if not storage.exists(url := storage.join(folder, NAME)):
            return None
        storage.check_version(url, stored := storage.read_json(url), VERSION)
        del stored["version"]
        try:
            return cls(**stored)
        except TypeError as error:
            raise InputError(f"{url} is damaged: {error}") from None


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


def _checked(folder: str, name: str, which: int) -> bytes:
    url = f"{folder}/{name}.{('tokens', 'documents')[which]}"
    try:
        described = storage.read(f"{folder}/{name}.documents")
        content = described[8:] if which else storage.read(url)
        if zlib.crc32(content).to_bytes(4, "little") == described[4 * which : 4 * which + 4]:
            return content
    except FileNotFoundError:
        pass
    raise InputError(f"{url} is missing or damaged. Delete {folder} and prepare its run again.")


def read_tokens(folder: str, name: str) -> np.ndarray:
    return np.frombuffer(_checked(folder, name, 0), TOKEN)


def read_documents(folder: str, name: str) -> np.ndarray:
    return np.frombuffer(_checked(folder, name, 1), DOCUMENT)


def read_kept(folder: str, name: str, index: Index) -> np.ndarray:
    """For each of a piece's documents, whether it is no copy."""
    if not index.sifted:
        return np.ones(index.pieces[name], bool)
    return np.frombuffer(storage.read(f"{folder}/{name}.copies"), np.uint8) == 0
