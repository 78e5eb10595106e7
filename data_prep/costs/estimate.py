"""How large a corpus's shards will be, before it is read."""

from collections.abc import Iterable

from data_prep.objectives.base import Objective
from data_prep.readers.formats import extension, is_packed, is_page
from data_prep.readers.sources import Source
from data_prep.settings import DataSettings

_COMPRESSION = 2.7
_MAIN_TEXT = 0.05
"""Its share of a web page, very roughly."""
_TEXT_FOR_IDS = 2
"""An id of two bytes stands for about four."""


def bytes_per_token(vocab_size: int) -> float:
    """In English text: 3.8 for 8,000 pieces, and 4.1 for 16,000."""
    return min(4.5, 4.13 * (vocab_size / 16_000) ** 0.13)


def tokens(files: Iterable[Source], vocab_size: int) -> int:
    return round(sum(map(text_bytes, files)) / bytes_per_token(vocab_size))


def text_bytes(file: Source) -> float:
    unpacked = file.size * (_COMPRESSION if is_packed(file.url) else 1)
    if extension(file.url) == ".bin":
        return unpacked * _TEXT_FOR_IDS
    return unpacked * (_MAIN_TEXT if is_page(file.url) else 1)


def rows(tokens: int, objective: Objective, seq_len: int) -> int:
    return -(-tokens // objective.window(seq_len)[1])


def row_bytes(objective: Objective, data: DataSettings, vocab_size: int) -> int:
    """The bytes that one row takes, over all of its stored copies."""
    width = 2 if vocab_size <= 1 << 16 else 4
    numbers = sum(objective.stored_widths(data.seq_len).values())
    return width * numbers * objective.stored_copies(data)
