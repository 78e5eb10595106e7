"""Hands a course of training to Ray, with the environment that its workers need."""

import os
from typing import TYPE_CHECKING

from cluster.connection import connected
from cluster.settings import ClusterError, ClusterSettings, WorkerError
from data_prep import host, retries, scratch, storage
from data_prep.errors import InputError, RunError
from pipeline import capacity

if TYPE_CHECKING:
    from cluster.supervisor import Course

_STORAGE = ("AWS_", "FSSPEC_", "AZURE_STORAGE_", retries.PATIENCE)
# These mean something on this machine only.
_OWN = ("AWS_PROFILE", "AWS_CA_BUNDLE", "AWS_CONTAINER_", "AWS_ROLE_", "FSSPEC_CONFIG_DIR")


def storage_environment() -> dict[str, str]:
    """The variables that say where remote storage is, and open it."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_STORAGE) and not name.startswith(_OWN) and not name.endswith("_FILE")
    }


def supervise(course: "Course", settings: ClusterSettings, out: str) -> None:
    settings = capacity.placement(settings)
    cores = max(host.cores(), settings.workers * (settings.cores or 1))
    lent = {} if storage.is_local(out) else storage_environment()
    try:
        with scratch.folder() as folder, connected(settings.address, cores, folder) as environment:
            from cluster.supervisor import Supervisor

            environment |= capacity.worker_environment(settings)
            Supervisor(course, settings, environment, lent, f"{folder}/train").run()
    except ClusterError as error:
        raise InputError(str(error)) from None
    except WorkerError as error:
        raise RunError(f"{error}. The same command goes on from the last checkpoint.") from None
