"""No filter drops held-out text, so that runs with different filters are scored on the same.

Which documents are held out is decided with the shards. So a filtered corpus stores a second piece
beside each piece, with all the documents that might be, as `Cleaning.for_held_out` leaves them.
"""

from data_prep.cleaning import FILTERING
from data_prep.corpus.pieces import Document
from data_prep.filters.basic import is_blank
from data_prep.filters.hashing import text_hash
from data_prep.settings import DataSettings

SUFFIX = "-unfiltered"
"""Follows the name of the piece beside which one lies."""


def share(data: DataSettings) -> float:
    """That of the documents which must be stored a second time."""
    is_filtered = FILTERING & data.model_dump(exclude_defaults=True).keys()
    return data.holdout if is_filtered and not data.valid else 0


def candidates(
    documents: list[Document], entries: dict[int, int], data: DataSettings, seed: int
) -> list[Document]:
    """Those whose hash is within the share, and each entry's lowest. `entries` are by file."""
    hashed = [(text_hash(d.text, seed), d) for d in documents if not is_blank(d.text)]
    if data.dedup != "none":  # copies that a filter drops never reach the search for duplicates
        firsts = dict(reversed(hashed))
        hashed = [(key, document) for key, document in hashed if firsts[key] is document]
    lowest: dict[int, int] = {}
    for key, document in hashed:
        entry = entries[document.file]
        lowest[entry] = min(key, lowest.get(entry, key))
    high = int(data.holdout * 2**64)
    return [d for key, d in hashed if key < high or key == lowest[entries[d.file]]]
