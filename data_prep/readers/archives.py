"""The members of zip files and tars, WebDataset's among them."""

import io
import posixpath
import tarfile
import zipfile
from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any, Self

from data_prep.errors import InputError
from data_prep.readers import files
from data_prep.readers.base import Reading, Stream

Member = tuple[str, IO[bytes]]
DAMAGE = (tarfile.TarError, zipfile.BadZipFile)
_HELD_BYTES = 1 << 24


class _Checked(tarfile.TarInfo):
    """`tarfile` takes a missing or damaged header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(error) from None


def of_tar(stream: Stream) -> Iterator[Member]:
    while stream.peek(1):  # tars may have been joined with `cat`
        with tarfile.open(fileobj=stream, mode="r|", bufsize=512, tarinfo=_Checked) as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if info.isfile() and (file := archive.extractfile(info)):
                    yield info.name, file
        while (ahead := stream.peek(1)).startswith(b"\0"):
            stream.read(len(ahead) - len(ahead.lstrip(b"\0")))


def of_zip(stream: Stream, url: str) -> Iterator[Member]:
    with files.seekable(stream) as file, zipfile.ZipFile(file) as archive:
        if "[Content_Types].xml" in archive.namelist() or "mimetype" in archive.namelist():
            raise InputError(f"{url} is an office document. Save it as text or CSV.")
        for info in sorted(archive.infolist(), key=lambda info: info.filename):
            try:
                member = None if info.is_dir() else archive.open(info)
            except (RuntimeError, NotImplementedError) as error:
                raise InputError(f"{url}, {info.filename} cannot be unpacked: {error}") from None
            if member:
                with member:
                    yield info.filename, member


def without_metadata(members: Iterator[Member], reading: Reading) -> Iterator[Member]:
    """Where a WebDataset sample has a `KEY.txt`, its `KEY.json` only describes that."""

    def key(member: Member) -> tuple[str, str]:
        folder, name = posixpath.split(member[0])
        return folder, name.partition(".")[0]

    visible = (
        (name, file)
        for name, file in members
        if not any(
            part.startswith((".", "__MACOSX")) for part in posixpath.normpath(name).split("/")
        )
    )
    for _, sample in groupby(visible, key):
        held: list[Member] = []
        has_text = False
        for name, file in sample:
            suffix = posixpath.basename(name).partition(".")[2].lower()
            if suffix == "json":
                if len(content := file.read(_HELD_BYTES)) < _HELD_BYTES:
                    held.append((name, io.BytesIO(content)))
                    continue
                file = _Joined(content, file)  # type: ignore[assignment]
            has_text |= suffix.removesuffix(".gz") in ("txt", "text", reading.data.text_field)
            yield name, file
        yield from [] if has_text else held


class _Joined:
    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def read(self, size: int) -> bytes:
        return self._start.read(size) or self._rest.read(size)
