"""Lists the files that a folder or glob holds, and tells which of them are not data."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from data_prep.io import clouds, listings, storage
from data_prep.io.listings import Entry
from data_prep.io.on_disk import DiskDict, DiskList
from data_prep.io.run_paths import RunPaths

_RUN_PARTS = {posixpath.basename(url) for url in RunPaths("", "run").parts}
_HIDDEN = re.compile(r"\.|__MACOSX$|__pycache__$")
_CACHED_FOLDERS = 1024
_FILES_FOR_A_NOTE = 100_000


class Listed(NamedTuple):
    url: str
    size: int
    stamp: str
    """Changes when the file does."""
    is_link: bool
    is_named: bool
    """Whether the pattern matched the file itself, and not a folder above it."""

    @classmethod
    def of(cls, url: str, info: Entry, is_named: bool = True) -> "Listed":
        """From what fsspec knows of the file."""
        stamp = info.get("ETag") or info.get("mtime") or info.get("updated")
        stamp = stamp or str(info.get("etag")).strip('"')  # Azure's listings may lack the quotes
        return cls(url, info.get("size") or 0, str(stamp), bool(info.get("islink")), is_named)


def real(url: str) -> str:
    """The URL with its links resolved."""
    return os.path.realpath(url) if storage.is_local(url) else url


def resolver() -> Callable[[str], str]:
    """`real` for the absolute URLs of many files. It resolves neighbours' folder once."""
    real_folder = lru_cache(_CACHED_FOLDERS)(os.path.realpath)

    def resolve(url: str) -> str:
        if not storage.is_local(url) or os.path.islink(url):
            return real(url)
        folder, name = os.path.split(url)
        return url if real_folder(folder) == folder else os.path.join(real_folder(folder), name)

    return resolve


def list_files(
    pattern: str, out: str, note: Callable[[str], None]
) -> tuple[Sequence[Listed], Sequence[str]]:
    """The visible files by name, each once; and apart from them, those that Lacuna wrote."""
    fs, path = storage.resolve(pattern)
    is_folder = storage.kind(pattern) == "directory"
    found = storage.call(pattern, lambda fs, path: _collect(_matches(fs, path, is_folder), note))
    literal = takewhile(lambda part: is_folder or not glob.has_magic(part), path.split("/"))
    is_local = storage.is_local(pattern)

    def url_of(name: str) -> str:
        return name if is_local else clouds.url_of(fs, name, pattern)

    root = real(url_of("/".join(literal) or "/"))
    own = storage.absolute(out)
    own = real(own) if storage.is_local(own) else _normalised(own)
    is_run, resolve = lru_cache(_CACHED_FOLDERS)(_is_run), resolver()

    def is_output(url: str) -> bool:
        for run, part in _possible_runs(url):
            is_asked_for = f"{root}/".startswith(f"{run}/{part}/")
            if (run if is_local else _normalised(run)) == own or (not is_asked_for and is_run(run)):
                return True
        return False

    targets, files, outputs = DiskDict[None](), DiskDict[Listed](), DiskList[str]()
    for file in _links_last(found):
        name, url = file.url, url_of(file.url)
        if _is_hidden(name, path):
            continue
        target = resolve(name) if is_local else url
        folder, _, base = name.rpartition("/")
        if is_output(target) or (not file.is_named and f"{folder}/.{base}.lacuna" in found):
            outputs.append(url)
        elif targets.add(target, None):
            files[url] = file._replace(url=url)
    return DiskList(files.values(by_key=True)), outputs


def _collect(files: Iterable[Listed], note: Callable[[str], None]) -> DiskDict[Listed]:
    """Each file by its name, as it was first found."""
    found = DiskDict[Listed]()
    count = 0
    for file in files:
        if found.add(file.url, file):
            count += 1
            if count % _FILES_FOR_A_NOTE == 0:
                note(f"Listed {count:,} files so far.")
    return found


def _links_last(found: DiskDict[Listed]) -> Iterator[Listed]:
    """By name, with the links after all the rest."""
    links = DiskList[Listed]()
    for entry in found.values(by_key=True):
        if entry.is_link:
            links.append(entry)
        else:
            yield entry
    yield from links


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


def _matches(fs: Any, path: str, is_folder: bool) -> Iterator[Listed]:
    """The files that a pattern names, and then those inside the folders that it names."""
    matches = [{"name": path, "type": "directory"}] if is_folder else listings.glob(fs, path)
    visible = (match for match in matches if not _is_hidden(match["name"], path))
    return _files_in(fs, visible, DiskDict(), parent=None)


def _files_in(
    fs: Any, entries: Iterable[Entry], visited: DiskDict[None], parent: str | None
) -> Iterator[Listed]:
    """The files among a folder's entries or a glob's matches, and those in their folders."""
    folders = DiskDict[Listed]()
    for entry in entries:
        name = entry["name"].rstrip("/") if parent else entry["name"]
        if parent and name == parent.rstrip("/"):
            continue
        if not _is_folder(fs, name, entry):
            yield Listed.of(name, entry, is_named=not parent)
        elif not (parent and _is_hidden(name, parent)):
            folders[name] = Listed.of(name, entry)
    for folder in _links_last(folders):
        if _may_enter(fs, folder.url, visited):
            yield from _files_in(fs, listings.ls(fs, folder.url), visited, parent=folder.url)


def _is_folder(fs: Any, name: str, entry: Entry) -> bool:
    return fs.isdir(name) if entry.get("islink") else entry["type"] == "directory"


def _may_enter(fs: Any, folder: str, visited: DiskDict[None]) -> bool:
    """Links are followed, unless they lead back or above. The folder then counts as visited."""
    target = folder
    if "file" in fs.protocol:
        target = os.path.realpath(folder)
        if PurePosixPath(os.path.realpath(posixpath.dirname(folder))).is_relative_to(target):
            return False
    return visited.add(target, None)
