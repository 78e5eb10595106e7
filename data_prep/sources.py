"""Which files make up the corpus."""

import glob
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from data_prep import readers, storage
from data_prep.errors import InputError
from data_prep.settings import DataSettings


@dataclass(frozen=True)
class Source:
    url: str
    size: int
    stamp: str
    """Changes when the file does."""
    limit: int | None = None
    """Read only this many documents."""
    entry: int = 0
    """Which entry of `data.input` named it."""

    def documents(self, data: DataSettings) -> Iterator[str]:
        return islice(readers.documents(self.url, data), self.limit)


def find_sources(data: DataSettings, out: str, note: Callable[[str], None]) -> list[Source]:
    """The corpus's files, each once: in the order of `data.input`, and by name within an entry."""
    patterns = [data.input] if isinstance(data.input, str) else data.input
    if not patterns or not all(patterns):
        raise InputError("data.input is not set. Name your text: data.input=my-text/")
    found = {
        source.url: replace(source, entry=entry)
        for entry, pattern in enumerate(patterns)
        for source in _expand(pattern, out, note)
    }
    sources = list(found.values())
    if not any(next(source.documents(data), None) for source in sources):
        raise InputError(f"the corpus is empty: there is no text in {', '.join(patterns)}")
    return sources if data.max_documents is None else _first(sources, data, data.max_documents)


def _expand(pattern: str, out: str, note: Callable[[str], None]) -> list[Source]:
    fs, path = storage.resolve(pattern)
    local = storage.is_local(pattern)
    try:
        if fs.isfile(path):
            readers.check_format(pattern)
            return [_source(storage.absolute(pattern), fs.info(path))]
        if fs.isdir(path):
            matches = {path: {"type": "directory"}}
        elif glob.has_magic(path):
            matches = fs.glob(path, detail=True)
        else:
            raise InputError(f"data.input: {pattern} does not exist")
        files: dict[str, dict[str, Any]] = {}
        skipped: set[str] = set()
        for match, info in matches.items():
            if fs.isdir(match) if info.get("islink") else info["type"] == "directory":
                inside = dict(_walk(fs, match))
                files |= {name: inside[name] for name in inside if readers.is_usual(name)}
                skipped |= inside.keys()
            elif not posixpath.basename(match).startswith("."):
                files[match] = info
    except OSError as error:
        raise InputError(f"data.input: cannot list {pattern}: {error}") from None

    def url(name: str) -> str:
        return name if local else fs.unstrip_protocol(name)

    own = storage.absolute(out) + "/"
    files = {name: info for name, info in files.items() if not url(name).startswith(own)}
    left_out = sorted(name for name in skipped - files.keys() if not url(name).startswith(own))
    if left_out:
        note(
            f"Left out {len(left_out)} file(s) not named as text or JSON Lines, such as "
            f"{left_out[0]}. A glob reads text files of any name."
        )
    if not files:
        raise InputError(f"data.input: {pattern} matches no text or JSON Lines file")
    for name in files:
        readers.check_format(name)
    return [_source(url(name), files[name]) for name in sorted(files)]


def _walk(fs: Any, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every file below a folder, through links, but for hidden ones."""
    for info in fs.ls(folder, detail=True):
        name = info["name"].rstrip("/")
        if posixpath.basename(name).startswith(".") or name == folder.rstrip("/"):
            continue
        if fs.isdir(name) if info.get("islink") else info["type"] == "directory":
            yield from _walk(fs, name)
        else:
            yield name, info


def _source(url: str, info: dict[str, Any]) -> Source:
    stamp = info.get("ETag") or info.get("mtime") or info.get("updated")
    return Source(url, info.get("size") or 0, str(stamp))


def _first(sources: list[Source], data: DataSettings, wanted: int) -> list[Source]:
    kept = []
    for source in sources:
        kept.append(replace(source, limit=wanted))
        wanted -= sum(1 for _ in kept[-1].documents(data))
        if not wanted:
            break
    return kept
