"""How a command's process answers and ends: its stdout, its exit status and its children."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from data_prep.errors import InputError, RunError

# Copies, which stay the user's when a run sends the originals to its log.
_STDOUT, _STDERR = os.dup(1), os.dup(2)
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _write(descriptor: int, text: str) -> None:
    with open(descriptor, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as file:
        print(text, file=file)


def answer(text: str) -> None:
    _write(_STDOUT, text)


def run_command(command: Callable[[], None], as_json: bool) -> NoReturn:
    interrupt_on_signals()
    if parent := os.environ.pop("LACUNA_PARENT", None):
        threading.Thread(target=_follow, args=[int(parent)], daemon=True).start()
    status, message = _outcome(command)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    if message:
        _end_children()
        with suppress(OSError):
            _write(_STDERR, f"lacuna: {message}")
            if as_json and parent:
                answer(json.dumps({"error": message}))
    os._exit(status)  # Beam and SentencePiece leave threads that cannot be asked to end


def interrupt_on_signals() -> None:
    """The first signal is a Ctrl-C. Later ones must not break into the cleaning up."""

    def interrupt(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt("by a signal")

    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup's
            signal.signal(number, interrupt)


def _outcome(command: Callable[[], None]) -> tuple[int, str | None]:
    interrupted = 1, "interrupted. The same command goes on from what was finished."
    try:
        command()
    except SystemExit as exit:
        # Typer answers Ctrl-C with 130, and Ray answers SIGTERM with 15.
        return (int(exit.code or 0), None) if exit.code in (None, 0, 1, 2) else interrupted
    except KeyboardInterrupt:
        return interrupted
    except InputError as error:
        return 2, str(error)
    except (RunError, OSError) as error:
        return 1, str(error)
    except Exception as error:
        traceback.print_exc()  # into the run's log, once there is one
        where = getattr(error, "__notes__", [""])[-1]
        return 1, f"{type(error).__name__}: {str(error).strip()[:500]}\n{where}".strip()
    return 0, None


def _follow(parent: int) -> None:
    """A run that `import lacuna` started ends with its caller."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGINT)


def _end_children() -> None:
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
