"""What is checked on a user's cluster before any long work."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.objectives.custom import load_noiser
from pipeline.display import Display
from pipeline.launch import capacity, ray_workers
from pipeline.resolve.settings import Training
from pipeline.run.folder import RunFolder

SUBMITTED = "LACUNA_SUBMITTED"
ACCEPTED = "The job has passed its checks."
SHARE = "Use a URL such as s3://…, or a folder that all machines mount."


def announce(display: Display) -> None:
    """`lacuna submit` waits for this line."""
    if SUBMITTED in os.environ:
        display.note(ACCEPTED)


@contextmanager
def marked(url: str) -> Iterator[str | None]:
    """A file that only those see who share a local path. That the path exists proves nothing."""
    if not storage.is_local(url):
        yield None
        return
    path = Path(storage.absolute(url))
    mark = next(folder for folder in (path, *path.parents) if folder.is_dir())
    mark /= f".lacuna-mark-{uuid.uuid4().hex}"
    try:
        mark.touch()
    except OSError as error:
        raise InputError(f"{url} cannot be written: {error.strerror}") from None
    try:
        yield str(mark)
    finally:
        mark.unlink()


def sees(mark: str) -> bool:
    with suppress(OSError):
        os.listdir(os.path.dirname(mark))  # NFS remembers what was absent
    return os.path.exists(mark)


def look(url: str, mark: str | None, noiser: str | None = None) -> None:
    """As a node."""
    if mark and not sees(mark):
        raise InputError(f"it does not see the local path {url}. {SHARE}")
    storage.exists(url)
    if noiser:
        load_noiser(noiser)


def check(training: Training, run: RunFolder) -> None:
    with ray_workers.joined(training.cluster):
        check_nodes(training, run)


def check_nodes(training: Training, run: RunFolder) -> None:
    from cluster import nodes

    if "GPU" not in nodes.await_start(training.cluster):
        capacity.check_cpu_precision(training)
    noiser = getattr(training.objective, "noiser", None) if training.objective.online else None
    with marked(run.url) as mark:
        answers = nodes.on_each(
            partial(look, run.url, mark, noiser), ray_workers.storage_environment()
        )
    for node, answer in answers.items():
        if isinstance(answer, ImportError):
            raise InputError(
                f"the node {node} lacks the module {answer.name}. Install the same Lacuna on every "
                "node; `lacuna submit` sends its code, but not the packages that it needs."
            )
        if answer:
            raise InputError(f"the node {node} cannot work on out={run.shown}: {answer}")
