"""Starts a job on a Beam runner and watches it."""

import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import apache_beam as beam
import grpc._server
import psutil
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.runner import create_runner

from data_prep.beam.graph import build
from data_prep.errors import InputError, RunError
from data_prep.job import Job, Progress
from data_prep.manifest import Manifest

_EMBEDDED = "FnApiRunner"


def run(
    job: Job, processes: int, options: Sequence[str], show: Callable[[Progress], None]
) -> Manifest:
    """`options` are Beam's own, and override the embedded runner's."""
    parsed = parse_options(options, processes)
    job.begin()
    finished: Future[None] = Future()

    def execute() -> None:
        try:
            with beam.Pipeline(options=parsed) as pipeline:
                build(pipeline, job)
            finished.set_result(None)
        except BaseException as error:
            finished.set_exception(error)

    with _embedded_workers() as lost_worker:
        # A daemon, because the embedded runner cannot be cancelled.
        threading.Thread(target=execute, daemon=True).start()
        while not wait([finished], timeout=0.1).done:
            show(progress := job.progress())
            if lost_worker() and (now := job.progress()).shards != now.planned:
                raise RunError(
                    f"a Beam worker died with {progress.parts} of {len(job.parts)} parts read, "
                    "perhaps for lack of memory. The same command goes on from there."
                )
        show(job.progress())
        finished.result()
    return job.finish()


def parse_options(options: Sequence[str], processes: int) -> PipelineOptions:
    # Beam's default runner would download a binary.
    embedded = [
        f"--runner={_EMBEDDED}",
        "--direct_running_mode=multi_processing",
        f"--direct_num_workers={processes}",
    ]
    try:
        parsed = PipelineOptions([*embedded, *options])
        standard = parsed.view_as(StandardOptions)
        if standard.runner.lower() in ("direct", "directrunner"):
            standard.runner = _EMBEDDED
        create_runner(standard.runner)
        parsed.get_all_options()
    except SystemExit:
        raise InputError(f"Beam does not accept these options: {shlex.join(options)}") from None
    except (ImportError, ValueError) as error:
        raise InputError(f"Beam cannot use {shlex.join(options)}: {error}") from None
    return parsed


@contextmanager
def _embedded_workers() -> Iterator[Callable[[], bool]]:
    """Confine the embedded runner, and yield a test for a dead worker, on which it would hang."""
    listen = grpc._server._Server.add_insecure_port

    def listen_on_loopback(server: Any, address: str) -> int:
        return listen(server, address.replace("[::]", "127.0.0.1"))

    me = psutil.Process()
    others = set(me.children(recursive=True))
    workers: set[psutil.Process] = set()

    def lost_worker() -> bool:
        for child in set(me.children(recursive=True)) - others - workers:
            with suppress(psutil.Error):
                if child.cmdline()[-1:] == ["apache_beam.runners.worker.sdk_worker_main"]:
                    workers.add(child)
        return not all(worker.is_running() for worker in workers)

    with (
        mock.patch.object(grpc._server._Server, "add_insecure_port", listen_on_loopback),
        # Beam hands this path to a shell as it is.
        mock.patch.object(sys, "executable", shlex.quote(sys.executable)),
    ):
        try:
            yield lost_worker
        finally:
            lost_worker()
            for worker in workers:
                with suppress(psutil.Error):
                    worker.kill()
