"""How large a corpus's shards will be, before it is read."""

from collections.abc import Iterable

from data_prep.objectives.base import Objective
from data_prep.readers.formats import extension, is_packed, is_page
from data_prep.readers.sources import Source
from data_prep.settings import DataSettings

_COMPRESSION = 2.7
_MAIN_TEXT = 0.05
"""Its share of a web page, very roughly."""


def bytes_per_token(vocab_size: int) -> float:
    """In English text: 3.8 for 8,000 pieces, and 4.1 for 16,000."""
    return min(4.5, 4.13 * (vocab_size / 16_000) ** 0.13)


def tokens(files: Iterable[Source], vocab_size: int) -> int:
    return round(sum(text_bytes(file, vocab_size) for file in files) / bytes_per_token(vocab_size))


def text_bytes(file: Source, vocab_size: int) -> float:
    """The vocabulary tells how wide the ids of a `.bin` file are."""
    unpacked = file.size * (_COMPRESSION if is_packed(file.url) else 1)
    if extension(file.url) == ".bin":
        return unpacked / _id_bytes(vocab_size) * bytes_per_token(vocab_size)
    return unpacked * (_MAIN_TEXT if is_page(file.url) else 1)


def rows(tokens: int, objective: Objective, seq_len: int) -> int:
    return -(-tokens // objective.window(seq_len)[1])


def row_bytes(objective: Objective, data: DataSettings, vocab_size: int) -> int:
    """The bytes that one row takes, over all of its stored copies."""
    numbers = sum(objective.stored_widths(data.seq_len).values())
    return _id_bytes(vocab_size) * numbers * objective.stored_copies(data)


def _id_bytes(vocab_size: int) -> int:
    return 2 if vocab_size <= 1 << 16 else 4
