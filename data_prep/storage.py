"""Files by URL, through fsspec. A written file appears whole or not at all."""

import hashlib
import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from data_prep.errors import InputError


def resolve(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if "://" not in url:
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(url))
    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {url}: {error}") from None


def is_local(url: str) -> bool:
    return isinstance(resolve(url)[0], LocalFileSystem)


def absolute(url: str) -> str:
    """The same place, as a process in another folder can find it."""
    return resolve(url)[1] if is_local(url) else url.rstrip("/")


def join(url: str, *names: str) -> str:
    return posixpath.join(url, *names)


def exists(url: str) -> bool:
    fs, path = resolve(url)
    return fs.exists(path)


def size(url: str) -> int:
    fs, path = resolve(url)
    return fs.size(path)


def names(folder: str) -> list[str]:
    """The sorted names in a folder; none if it is absent."""
    fs, path = resolve(folder)
    fs.invalidate_cache(path)
    try:
        return sorted(posixpath.basename(entry.rstrip("/")) for entry in fs.ls(path, detail=False))
    except FileNotFoundError:
        return []


def read(url: str, start: int | None = None, end: int | None = None) -> bytes:
    fs, path = resolve(url)
    return fs.cat_file(path, start=start, end=end)


def sha256(url: str) -> str:
    fs, path = resolve(url)
    digest = hashlib.sha256()
    with fs.open(path, "rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def writing(url: str) -> Iterator[str]:
    """Yield a local path to fill. It becomes `url` if the block ends without an error."""
    fs, path = resolve(url)
    local = isinstance(fs, LocalFileSystem)
    folder = Path(path).parent if local else Path(tempfile.gettempdir())
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".partial-{uuid.uuid4().hex}"
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield str(partial)
        if local:
            partial.chmod(mode)  # safetensors replaces the file by one that only its owner reads
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        else:
            fs.put_file(str(partial), path)
    finally:
        partial.unlink(missing_ok=True)


def write(url: str, content: bytes | str) -> None:
    with writing(url) as path:
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def remove(url: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    fs, path = resolve(url)
    if isinstance(fs, LocalFileSystem) and os.path.isdir(path):
        shutil.rmtree(path)
    else:
        for file in fs.find(path):  # not `rm`, which reads its path as a glob
            fs.rm_file(file)


def write_json(url: str, value: Any) -> None:
    write(url, json.dumps(value, indent=1) + "\n")


def read_json(url: str) -> Any:
    try:
        return json.loads(read(url))
    except ValueError as error:
        raise InputError(f"{url} is damaged: {error}") from None


class NewerFormatError(InputError):
    """A file is sound, but was written by a later release."""


def check_version(url: str, document: Any, newest: int) -> None:
    version = document.get("version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{url} is damaged or not Lacuna's: it has no format version")
    if version > newest:
        raise NewerFormatError(
            f"{url} has format version {version}, and this release reads up to {newest}. "
            "Upgrade Lacuna."
        )
