"""Reads a list of a corpus's files, such as Common Crawl's `warc.paths.gz`."""

import posixpath
from collections.abc import Iterator

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.io.on_disk import DiskDict
from data_prep.readers import files, formats, text
from data_prep.readers.base import Reading
from data_prep.settings import DataSettings


def is_list(url: str) -> bool:
    return formats.extension(url) == ".paths"


def urls_in(url: str, data: DataSettings) -> Iterator[str]:
    """The files on the list's lines, each once."""
    paths = DiskDict[str]()
    with files.opened(url) as packed:
        stream = files.unpacked(packed, url)
        encoding = text.find_encoding(files.head_of(stream), Reading(url, data))
        for line in text.decoded(stream, encoding):
            if path := line.strip(" \t\n\ufeff"):
                paths[path] = path
    if not any(paths.values()):
        raise InputError(f"{url} lists no file")
    first = next((path for path in paths.values() if not _is_absolute(path)), None)
    root = (data.root or _root(url, first)) if first else ""
    for path in paths.values():
        yield storage.absolute(path if _is_absolute(path) else storage.join(root, path))


def _is_absolute(path: str) -> bool:
    return "://" in path or path.startswith("/")


def _root(url: str, path: str) -> str:
    """The nearest folder above the list from which the path leads to a file."""
    for folder in _above(storage.absolute(url)):
        if storage.kind(storage.join(folder, path)) == "file":
            return folder
    raise InputError(
        f"{url} lists {path}, which is in no folder above it. Say where its paths start, as in "
        "data.root=s3://commoncrawl."
    )


def _above(url: str) -> Iterator[str]:
    scheme, separator, path = url.rpartition("://")
    while (folder := posixpath.dirname(path)) not in (path, ""):
        yield scheme + separator + folder
        path = folder
