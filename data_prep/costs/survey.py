"""Reads and cleans the starts of a few files, and scales what it finds to the whole corpus."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from data_prep.cleaning import Cleaning
from data_prep.filters import dedup, words
from data_prep.readers import files
from data_prep.readers.base import Reading, Record
from data_prep.readers.sources import Source, spread
from data_prep.settings import DataSettings
from data_prep.shards import estimate

_FILES = 8
_SECONDS_FOR_EACH = 0.4
_LEAST_BYTES = 50_000


@dataclass(frozen=True)
class Survey:
    """Totals for a corpus. Duplicates count as kept."""

    text_bytes: float
    kept_bytes: float
    kept_documents: float
    seconds: float
    """On one core of this machine, for reading, cleaning and MinHash."""


def survey(corpus: Sequence[Source], data: DataSettings) -> Survey:
    """`corpus` has whole files."""
    clean = Cleaning(data)
    sample = list(islice(spread(corpus), _FILES))
    for record in islice(sample[0].records(Reading(sample[0].url, data)), 5):
        clean("" if record.problem else record.text)  # which loads the libraries and the models
    totals = np.sum([_measure(file, data, clean) for file in sample], axis=0)
    scale = sum(file.size for file in corpus) / max(1, sum(file.size for file in sample))
    return Survey(*(scale * totals).tolist())


def _measure(file: Source, data: DataSettings, clean: Cleaning) -> np.ndarray:
    """A `Survey`'s fields for one file, from as much of it as a moment allows."""
    reading = Reading(file.url, data)
    totals = np.zeros(4)
    position, began = 0, time.process_time()
    for record in file.records(reading):
        totals[3] = time.process_time() - began
        has_chunks = reading.found["format"] not in ("parquet", "zip")
        # A reader takes a chunk at a time. When it takes the next, those before are used up.
        is_between_chunks = reading.position() != position or not has_chunks
        if totals[3] > _SECONDS_FOR_EACH and totals[0] > _LEAST_BYTES and is_between_chunks:
            if has_chunks:
                return totals * max(1, file.size * files.expansion(file.url) / position)
            return totals * max(1, estimate.text_bytes(file) / totals[0])
        position = reading.position()
        if not record.problem:
            totals[:3] += _cleaned(record, data, clean)
    totals[3] = time.process_time() - began
    return totals


def _cleaned(record: Record, data: DataSettings, clean: Cleaning) -> tuple[int, int, int]:
    """A record's bytes of text, and the bytes and the documents that are kept of it."""
    text, reason = clean(record.text, record.url, record.language)
    if reason:
        return len(record.text.encode()), 0, 0
    if data.dedup == "near":
        dedup.band_keys(words.word_hashes(text))
    return len(record.text.encode()), len(text.encode()), 1
