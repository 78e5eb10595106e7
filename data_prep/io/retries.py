"""Retries requests to remote storage through transient failures."""

import errno
import os
import threading
from collections.abc import Callable
from typing import TypeVar

import tenacity

from data_prep.errors import InputError, RunError

T = TypeVar("T")

PATIENCE = "LACUNA_STORAGE_PATIENCE_S"
_PATIENCE_S, _FIRST_CONTACT_S = 300, 5
_TRANSIENT_ERRNOS = {errno.EBUSY, errno.EIO, errno.EREMOTEIO, errno.ENETUNREACH, errno.EHOSTUNREACH}
# By name, since botocore and aiohttp are slow to import.
_TRANSIENT_CLASSES = {
    *("ConnectionError", "TimeoutError", "HTTPClientError", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "ResponseParserError"),
}
_answered: set[str] = set()
_hurried = threading.Event()


def expect(url: str) -> None:
    """Record that this storage exists, so that silence means an outage and not a wrong URL."""
    _answered.add(_service(url))


def hurry() -> None:
    """Stop retrying: the command is failing, and its tidying up is not worth a wait."""
    _hurried.set()


def _service(url: str) -> str:
    return "/".join(url.split("/")[:3])


def _is_transient(error: BaseException | None) -> bool:
    if error is None:
        return False
    status = getattr(error, "status", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    if isinstance(error, FileNotFoundError):
        return _is_transient(error.__cause__)  # fsspec's answer to any failure of a web server
    classes = {kind.__name__ for kind in type(error).__mro__}
    return bool(classes & _TRANSIENT_CLASSES) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS


def patiently(url: str, work: Callable[[], T]) -> T:
    """Call `work` until it succeeds or the time is up. It must be safe to repeat."""
    known = _service(url) in _answered
    seconds = float(os.environ.get(PATIENCE, _PATIENCE_S)) if known else _FIRST_CONTACT_S
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_random_exponential(0.2, 5),
        stop=tenacity.stop_after_delay(seconds) | tenacity.stop_when_event_set(_hurried),
        reraise=True,
    )
    try:
        result = attempts(work)
    except Exception as error:
        if _is_transient(error):
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
            if known:
                raise RunError(
                    f"the storage of {url} has failed for {seconds:g} s ({cause}). "
                    "The same command goes on once it is back."
                ) from None
            raise InputError(f"the storage of {url} does not answer: {cause}") from None
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            raise InputError(f"no access to {url}: {error}. Check the credentials.") from None
        if type(error).__name__ == "ParamValidationError":
            raise InputError(f"cannot open {url}: {str(error).splitlines()[-1]}") from None
        if isinstance(error, FileNotFoundError):
            expect(url)
        raise
    expect(url)
    return result
