"""Which files belong to a data set that `datasets` has written with `save_to_disk`."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.readers import formats
from data_prep.readers.base import listing
from data_prep.readers.folders import Listed

_SPLITS, _STATE = "dataset_dict.json", "state.json"


def own_files(listed: Sequence[Listed], key: str, note: Callable[[str], None]) -> Iterator[Listed]:
    """The files without the splits other than `train`, and without an earlier save's shards."""
    others = set[str]()
    for file in listed if key not in ("", "data.exclude") else ():
        if posixpath.basename(file.url) == _SPLITS:
            others.update(_other_splits(posixpath.dirname(file.url), key, note))
    shards_in = lru_cache(64)(_shards_in)
    for file in listed:
        folder, name = posixpath.split(file.url)
        if folder in others:
            continue
        own = shards_in(folder) if formats.is_saved_shard(name) and not file.is_named else None
        if own is None or name in own:
            yield file


def _described(folder: str, name: str) -> dict[str, Any]:
    url = storage.join(folder, name)
    stored = storage.read_json(url) if storage.exists(url) else None
    return stored if isinstance(stored, dict) else {}


def _other_splits(folder: str, key: str, note: Callable[[str], None]) -> Iterable[str]:
    named = map(str, _described(folder, _SPLITS).get("splits", ()))
    splits = [name for name in named if storage.exists(storage.join(folder, name, _STATE))]
    if len(splits) < 2:
        return ()
    if key not in ("data.input", "data.train") or "train" not in splits:
        example = storage.join(folder, splits[-1])
        raise InputError(f"{key}: {folder} has the splits {listing(splits)}. Name one: {example}")
    note(f"Of the splits {listing(splits)} in {folder}, only 'train' is read.")
    return (f"{folder}/{name}" for name in splits if name != "train")


def _shards_in(folder: str) -> set[str] | None:
    """Those that its state lists, if it has one. Saving again deletes none of the others."""
    files = _described(folder, _STATE).get("_data_files")
    if not isinstance(files, list):
        return None
    names = {str(each.get("filename")) for each in files if isinstance(each, dict)}
    if missing := names.difference(storage.names(folder)):
        raise InputError(
            f"{folder} is incomplete: its {_STATE} lists {min(missing)}, which is gone"
        )
    return names
