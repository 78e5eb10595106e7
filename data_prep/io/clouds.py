"""What differs between S3, Google Cloud Storage and Azure Blob Storage behind fsspec."""

import asyncio
import os
from typing import Any

import fsspec.config
from fsspec.asyn import sync

CONNECTIONS = 64
"""To one S3 server. botocore would keep 10, for all the threads that read and write at once."""
_S3, _GCS, _AZURE = ("s3", "s3a"), ("gs", "gcs"), ("abfs", "abfss", "az")
_PACKAGES = dict.fromkeys(_GCS, "gcsfs") | dict.fromkeys(_AZURE, "adlfs")
_COPY_POLL_S = 0.5

# Otherwise gcsfs asks the metadata address where it runs, and tells Google with each request.
os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")


def _scheme(url: str) -> str:
    return url.partition("://")[0].rpartition("::")[2]


def _speaks(fs: Any, schemes: tuple[str, ...]) -> bool:
    return schemes[0] in ([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol)


def is_s3(fs: Any) -> bool:
    return _speaks(fs, _S3)


def is_gcs(fs: Any) -> bool:
    return _speaks(fs, _GCS)


def is_azure(fs: Any) -> bool:
    return _speaks(fs, _AZURE)


def has_buckets(fs: Any) -> bool:
    return is_s3(fs) or is_azure(fs) or is_gcs(fs)


def package(url: str) -> str | None:
    """The optional package that a URL needs."""
    return _PACKAGES.get(_scheme(url))


def options(url: str) -> dict[str, Any]:
    """Arguments for a URL's file system. Those in the user's fsspec configuration win."""
    if url.partition("://")[0] not in _S3:
        return {}
    config = {"max_pool_connections": CONNECTIONS}
    for scheme in _S3:
        config |= fsspec.config.conf.get(scheme, {}).get("config_kwargs", {})
    return {"config_kwargs": config}


def url_of(fs: Any, path: str, like: str) -> str:
    """The URL of a path on the storage of another URL, whose Azure account fsspec would drop."""
    host = like.partition("://")[2].partition("/")[0].rpartition("@")[2]
    if not (is_azure(fs) and host.endswith(".core.windows.net")):
        return fs.unstrip_protocol(path)
    container, slash, name = path.partition("/")
    return f"abfss://{container}@{host}{slash}{name}"


def copy(fs: Any, source: str, target: str) -> None:
    """Copy a file within one storage, and return once the copy is whole."""
    fs.cp_file(source, target)
    if is_azure(fs):
        sync(fs.loop, _await_azure_copy, fs, target)


async def _await_azure_copy(fs: Any, path: str) -> None:
    """adlfs only starts a copy, which Azure goes on with in the background."""
    container, name, _ = fs.split_path(path)
    blob = fs.service_client.get_blob_client(container, name)
    while (state := (await blob.get_blob_properties()).copy).status == "pending":
        await asyncio.sleep(_COPY_POLL_S)
    if state.status != "success":
        await blob.delete_blob()  # a failed copy leaves an empty file
        raise ConnectionError(f"Azure's copy to {path} {state.status}: {state.status_description}")
