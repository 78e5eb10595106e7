"""The lock on a run: a small file that its holder keeps renewing, on any storage.

Each new holder creates the file with the next number, which only one can do. A lease whose file
has not changed for its term is over, whatever the clocks of two machines say.
"""

import json
import os
import re
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_prep.errors import InputError, RunError
from data_prep.io import ownership, storage

TERM_S = 30.0
_RENEWALS = 10
_SKEW_S = 600
_FILE = ownership.File(lambda url: ownership.is_json_with(url, "id", "expires"))


class Lease:
    def __init__(self, folder: str, shown: str, term: float = TERM_S) -> None:
        self._folder, self._shown, self._term = folder, shown, term
        self._holder = {
            "id": uuid.uuid4().hex,
            "host": os.uname().nodename,
            **_process(os.getpid()),
        }
        self._renewed, self._lost = 0.0, False
        self._busy, self._released = threading.Lock(), threading.Event()
        self.url = ""

    def acquire(self, note: Callable[[str], None]) -> None:
        while True:
            held = self._numbers()
            if held and not self._wait_out(self._file(held[-1]), note):
                continue
            self.url = self._file(max(held, default=0) + 1)
            storage.create(self.url, self._content())
            if self._is_mine():
                break
            if _read(self.url).get("id") == self._holder["id"]:
                _FILE.remove(self.url)
        self._renewed = time.time()
        for number in held:
            _FILE.remove(self._file(number))

    def keep(self, lost: Callable[[RunError], None]) -> None:
        """Renew it in the background."""

        def renew() -> None:
            while not self._released.wait(self._term / _RENEWALS):
                with suppress(Exception):  # in an outage, no rival can take the lease either
                    self._renew()
                if self._lost:
                    return lost(self._loss())

        threading.Thread(target=renew, daemon=True).start()

    def check(self) -> None:
        """Raise if the lease is lost. Call it before a write: the process may have been frozen."""
        if time.time() - self._renewed > self._term / 2:
            self._renew()
        if self._lost:
            raise self._loss()

    def release(self) -> None:
        self._released.set()
        # A renewal that is stuck in an outage is not worth a wait: the lease runs out by itself.
        if not self._busy.acquire(timeout=self._term / 2):
            return
        with suppress(OSError, RunError):
            if not self._lost and self._is_mine():
                _FILE.remove(self.url)
                if storage.is_local(self._folder):
                    os.rmdir(self._folder)

    def _renew(self) -> None:
        with self._busy:
            if not self._released.is_set():
                began = time.time()
                self._lost = self._lost or not self._is_mine()
                if not self._lost:
                    storage.write(self.url, self._content())
                    self._renewed = began

    def _loss(self) -> RunError:
        return RunError(f"another process took {self._shown} over when this one's lease ran out")

    def _content(self) -> bytes:
        return json.dumps(self._holder | {"expires": time.time() + self._term}).encode()

    def _file(self, number: int) -> str:
        return storage.join(self._folder, f"{number:06d}.json")

    def _numbers(self) -> list[int]:
        matches = (re.fullmatch(r"(\d{6})\.json", name) for name in storage.names(self._folder))
        return sorted(int(match[1]) for match in matches if match)

    def _is_mine(self) -> bool:
        newest = self._file(max(self._numbers(), default=0))
        return newest == self.url and _read(self.url).get("id") == self._holder["id"]

    def _wait_out(self, url: str, note: Callable[[str], None]) -> bool:
        """Wait for a lease to expire. False if it is released; raises if it is renewed."""
        with suppress(FileNotFoundError):
            _FILE.check(url)
        first, began = _read(url), time.monotonic()
        if _has_died(first) or time.time() > first.get("expires", float("inf")) + _SKEW_S:
            return True
        told = False
        while (waited := time.monotonic() - began) < self._term:
            time.sleep(self._term / _RENEWALS / 10)
            if not storage.exists(url):
                return False
            now = _read(url)
            if now and now != first:
                raise InputError(
                    f"{self._shown} is in use by another live process (id {now.get('pid')} on "
                    f"{now.get('host')}). Wait for it, end it, or choose another out=."
                )
            if not told and waited > 2 * self._term / _RENEWALS:
                note(f"Waiting up to {self._term:g} s for an earlier process's lease to run out.")
                told = True
        return True


def _read(url: str) -> dict[str, Any]:
    try:
        content = json.loads(storage.read(url))
    except (FileNotFoundError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _process(pid: int) -> dict[str, Any]:
    """Identify a process by more than its id, since ids repeat in time and in containers."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        known = {"pid": pid, "machine": f"{boot} {os.readlink('/proc/self/ns/pid')}"}
        with suppress(FileNotFoundError, ProcessLookupError):
            state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            return known | {"started": None if state == "Z" else fields[18]}
        return known | {"started": None}
    return {"pid": pid}


def _has_died(holder: dict[str, Any]) -> bool:
    if "machine" not in holder:
        return False
    now = _process(holder["pid"])
    return now.get("machine") == holder["machine"] and now["started"] != holder["started"]
