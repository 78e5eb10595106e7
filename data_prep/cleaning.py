"""Repairs a document, and puts it through the filters."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from data_prep.errors import InputError
from data_prep.filters import FILTERS, Filter, overlap
from data_prep.readers.base import Reading
from data_prep.readers.reading import records
from data_prep.readers.sources import Source
from data_prep.settings import DataSettings

_PLAIN = re.compile(r"[ -~\t\n]*")


@cache
def _repairs() -> Any:
    import ftfy

    # Only what is broken: curly quotes, wide letters and HTML entities may well be meant.
    return ftfy.TextFixerConfig(
        uncurl_quotes=False, fix_character_width=False, unescape_html=False, explain=False
    )


def repaired(text: str) -> str:
    import ftfy

    return text if _PLAIN.fullmatch(text) else ftfy.fix_text(text, _repairs())


def filters_for(data: DataSettings, evaluation: np.ndarray | None = None) -> list[Filter]:
    """Every filter with its settings. Without `evaluation_hashes`, nothing overlaps."""
    settings = dict(data) | {"evaluation": evaluation}
    return [kind.model_validate(settings) for kind in FILTERS.values()]


def first_reason(text: str, filters: list[Filter]) -> str | None:
    return next(filter(None, (each.reason(text) for each in filters)), None)


def evaluation_hashes(files: Iterable[Source], data: DataSettings) -> np.ndarray:
    """The sorted n-gram hashes of every string in the files, in whichever field it stands."""
    defaults = DataSettings.model_validate({"max_record_chars": data.max_record_chars})
    found = [np.zeros(0, np.uint64)]
    for file in files:
        before = len(found)
        for record in records(Reading(file.url, defaults, everything=True)):
            if record.problem:
                raise InputError(f"data.exclude: {record.place(file.url)}: {record.problem}")
            text = repaired(record.text) if data.repair else record.text
            found.append(overlap.ngram_hashes(text))
        if not any(map(len, found[before:])):
            raise InputError(f"data.exclude: there is no text in {file.url}")
    return np.unique(np.concatenate(found))
