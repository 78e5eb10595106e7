"""Lists the files that a folder or glob holds, and tells which of them are not data."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from data_prep.io import clouds, storage
from data_prep.io.run_paths import RunPaths

_RUN_PARTS = {posixpath.basename(url) for url in RunPaths("", "run").parts}
_HIDDEN = re.compile(r"\.|__MACOSX$|__pycache__$")


class Listed(NamedTuple):
    url: str
    size: int
    stamp: str
    """Changes when the file does."""
    is_link: bool
    is_named: bool
    """Whether the pattern matched the file itself, and not a folder above it."""

    @classmethod
    def of(cls, url: str, info: dict[str, Any], is_named: bool = True) -> "Listed":
        """From what fsspec knows of the file."""
        stamp = info.get("ETag") or info.get("mtime") or info.get("updated")
        stamp = stamp or str(info.get("etag")).strip('"')  # Azure's listings may lack the quotes
        return cls(url, info.get("size") or 0, str(stamp), bool(info.get("islink")), is_named)


def real(url: str) -> str:
    """The URL with its links resolved."""
    return os.path.realpath(url) if storage.is_local(url) else url


def resolver() -> Callable[[str], str]:
    """`real` for the absolute URLs of many files. It resolves each folder only once."""
    real_folder = cache(os.path.realpath)

    def resolve(url: str) -> str:
        if not storage.is_local(url) or os.path.islink(url):
            return real(url)
        folder, name = os.path.split(url)
        return url if real_folder(folder) == folder else os.path.join(real_folder(folder), name)

    return resolve


def list_files(pattern: str, out: str) -> tuple[list[Listed], list[str]]:
    """The visible files by name, each once; and apart from them, those that Lacuna wrote."""
    fs, path = storage.resolve(pattern)
    is_folder = storage.kind(pattern) == "directory"
    found = storage.call(pattern, lambda fs, path: _matches(fs, path, is_folder))
    literal = takewhile(lambda part: is_folder or not glob.has_magic(part), path.split("/"))
    is_local = storage.is_local(pattern)

    def url_of(name: str) -> str:
        return name if is_local else clouds.url_of(fs, name, pattern)

    root = real(url_of("/".join(literal) or "/"))
    own = storage.absolute(out)
    own = real(own) if storage.is_local(own) else _normalised(own)
    is_run, resolve = cache(_is_run), resolver()

    def is_output(url: str) -> bool:
        for run, part in _possible_runs(url):
            is_asked_for = f"{root}/".startswith(f"{run}/{part}/")
            if (run if is_local else _normalised(run)) == own or (not is_asked_for and is_run(run)):
                return True
        return False

    files: dict[str, Listed] = {}
    outputs = []
    for name in sorted(found, key=lambda name: (found[name].is_link, name)):
        if _is_hidden(name, path):
            continue
        file = found[name]._replace(url=url_of(name))
        target = resolve(name) if is_local else file.url
        receipt = posixpath.join(posixpath.dirname(name), f".{posixpath.basename(name)}.lacuna")
        if is_output(target) or (receipt in found and not file.is_named):
            outputs.append(file.url)
        else:
            files.setdefault(target, file)
    return sorted(files.values(), key=lambda file: file.url), outputs


def _normalised(url: str) -> str:
    """One spelling for the URLs of a remote path, such as `az://` and `abfss://`."""
    fs, path = storage.resolve(url)
    return fs.unstrip_protocol(path)


def _possible_runs(url: str) -> Iterator[tuple[str, str]]:
    """Each folder above a file from which the path goes on by the name of a run's part."""
    names = url.split("/")
    for index, name in enumerate(names):
        if name in _RUN_PARTS:
            yield "/".join(names[:index]), name


def _is_run(folder: str) -> bool:
    run = RunPaths(folder, folder)
    if storage.exists(run.provenance):
        return True
    # Earlier releases left no provenance.
    description = storage.join(run.tokenizer, "lacuna.json")
    return storage.exists(run.recipe_file) and storage.exists(description)


def _is_hidden(name: str, pattern: str) -> bool:
    """A hidden folder counts only if the pattern spells it out."""
    return any(map(_HIDDEN.match, set(name.split("/")) - set(pattern.split("/"))))


def _matches(fs: Any, path: str, is_folder: bool) -> dict[str, Listed]:
    """The files that a pattern names, and those inside the folders that it names."""
    matches = {path: {"type": "directory"}} if is_folder else fs.glob(path, detail=True)
    found: dict[str, Listed] = {}
    visited: set[str] = set()
    for match, info in _links_last(matches):
        if _is_hidden(match, path):
            continue
        if _is_folder(fs, match, info):
            for file in _walk(fs, match, visited):
                found.setdefault(file.url, file)
        else:
            found[match] = Listed.of(match, info)
    return found


def _links_last(entries: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(entries.items(), key=lambda entry: (bool(entry[1].get("islink")), entry[0]))


def _is_folder(fs: Any, name: str, info: dict[str, Any]) -> bool:
    return fs.isdir(name) if info.get("islink") else info["type"] == "directory"


def _walk(fs: Any, folder: str, visited: set[str]) -> Iterator[Listed]:
    """Every file below a folder. Links are followed, unless they lead back or above."""
    target = folder
    if "file" in fs.protocol:
        target = os.path.realpath(folder)
        if PurePosixPath(os.path.realpath(posixpath.dirname(folder))).is_relative_to(target):
            return
    if target in visited:
        return
    visited.add(target)
    entries = {info["name"].rstrip("/"): info for info in fs.ls(folder, detail=True)}
    for name, info in _links_last(entries):
        if name == folder.rstrip("/"):
            continue
        if not _is_folder(fs, name, info):
            yield Listed.of(name, info, is_named=False)
        elif not _is_hidden(name, folder):
            yield from _walk(fs, name, visited)
