"""Makes documents of the rows of ids that a file of `data.format=tokens` holds."""

from collections.abc import Iterable, Iterator

import numpy as np

from data_prep.errors import InputError
from data_prep.readers.base import Reading, Record

_BATCH_TOKENS = 1 << 17


def documents(rows: Iterable[Record], reading: Reading) -> Iterator[Record]:
    """Each with its `ids` and their text. A bad record is passed on as it is."""
    held: list[Record] = []
    tokens = 0
    for row in rows:
        if row.problem or tokens >= _BATCH_TOKENS:
            yield from _split(held, reading)
            held, tokens = [], 0
        if row.problem:
            yield row
        else:
            held.append(row)
            tokens += 1 + len(row.ids)
    yield from _split(held, reading)


def _split(rows: list[Record], reading: Reading) -> Iterator[Record]:
    """A document ends with its row, or at a start, end or padding token, which is left out."""
    rows, decoder = [row for row in rows if len(row.ids)], reading.tokenizer
    if not rows:
        return
    ids, unit = np.concatenate([row.ids for row in rows]), rows[0].unit
    edges = np.cumsum([0, *(len(row.ids) for row in rows)])

    def numbers(positions: np.ndarray) -> list[int]:
        own = edges.searchsorted(positions, "right") - 1
        within = positions - edges[own] if unit == "token" else 0
        return (np.array([row.number for row in rows])[own] + within).tolist()

    if ids.min() < 0 or ids.max() >= decoder.size:
        at = np.flatnonzero((ids < 0) | (ids >= decoder.size))[:1]
        place = rows[0]._replace(number=numbers(at)[0]).place(reading.url)
        raise InputError(
            f"{place}: the id {ids[at[0]]} is beyond the tokenizer's vocabulary, whose ids go from "
            f"0 to {decoder.size - 1}. Name the tokenizer that made the file, in tokenizer.path or "
            "model.init."
        )
    ids = ids.astype(np.uint32, copy=False)
    borders = np.flatnonzero(decoder.is_border.take(ids))
    cuts = np.unique(np.concatenate([edges, borders, borders + 1]))
    is_text = ~decoder.is_border[ids[cuts[:-1]]]
    starts, ends = cuts[:-1][is_text], cuts[1:][is_text]
    found = numbers(starts), decoder.texts(ids, starts, ends), starts.tolist(), ends.tolist()
    for number, text, start, end in zip(*found, strict=True):
        yield Record(number, text, unit=unit, ids=ids[start:end])
