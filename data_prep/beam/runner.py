"""A job's Beam graph, which is started on a runner and watched."""

import shlex
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.runner import create_runner

from data_prep.beam import backends
from data_prep.errors import InputError, RunError
from data_prep.io import retries
from data_prep.io.secrets import hidden
from data_prep.job import Errors, PrepJob, Progress
from data_prep.shards.manifest import Manifest
from data_prep.steps import Step

_EMBEDDED = "FnApiRunner"
_DASK = "apache_beam.runners.dask.dask_runner.DaskRunner"
_ALIASES = {"direct": _EMBEDDED, "dask": _DASK}
_LONGEST_PAUSE_S = 60
_LANE_BYTES = 1 << 25

Keyed = list[tuple[int, Any]]


def run(
    job: PrepJob,
    processes: int,
    options: Sequence[str],
    show: Callable[[Progress], None],
    environment: dict[str, str],
    note: Callable[[str], None],
) -> Manifest:
    """Run a job to its end.

    `options` are Beam's own, and override the embedded runner's. That runner's workers get the
    variables of `environment`, unless the user has set them.
    """
    parsed = parse_options(options, processes)
    job.begin()
    pipeline = beam.Pipeline(options=parsed)
    build(pipeline, job)
    if is_remote(parsed):
        with backends.submitted(pipeline, note) as wait_for_it:
            _watch(job, wait_for_it, lambda: None, show)
        return job.finish()
    if parsed.view_as(StandardOptions).runner == _DASK:
        watching = backends.watched_dask(parsed.get_all_options(), job.run.tokenizer)
    else:
        watching = backends.watched_embedded(environment)
    with watching as trouble:
        _watch(job, lambda: pipeline.run().wait_until_finish(), trouble, show)
    return job.finish()


def is_remote(options: PipelineOptions) -> bool:
    runner = options.view_as(StandardOptions).runner
    return runner not in (_EMBEDDED, _DASK) and "direct" not in runner.lower()


def _watch(
    job: PrepJob,
    until_done: Callable[[], None],
    trouble: Callable[[], str | None],
    show: Callable[[Progress], None],
) -> None:
    """Show the job's progress while another thread waits for it. Raises unless it gets done."""
    finished: Future[None] = Future()

    def execute() -> None:
        try:
            until_done()
            finished.set_result(None)
        except BaseException as error:
            finished.set_exception(error)

    # A daemon, because the embedded runner cannot be cancelled.
    threading.Thread(target=execute, daemon=True).start()
    pause = 0.0
    while not wait([finished], timeout=0.2 + pause).done:
        began = time.monotonic()
        cause = trouble()
        show(now := job.progress())
        if cause and not now.is_done:
            raise RunError(
                f"{cause}, with {now.done} of {now.items} {now.title}. "
                "The same command goes on from there."
            )
        pause = min(20 * (time.monotonic() - began), _LONGEST_PAUSE_S)
    show(now := job.progress())
    error = finished.exception()
    if error and (reported := job.errors.latest()):
        raise RunError(f"data prep failed: {reported}") from error
    if error:
        raise RunError(f"Beam failed: {error!r:.500}. The same command goes on.") from error
    if not now.is_done:
        raise RunError(f"the Beam runner ended with {now.done} of {now.items} {now.title}")


def parse_options(options: Sequence[str], processes: int) -> PipelineOptions:
    # Beam's default runner would download a binary.
    defaults = [
        f"--runner={_EMBEDDED}",
        "--direct_running_mode=multi_processing",
        f"--direct_num_workers={processes}",
    ]
    try:
        named = PipelineOptions([*defaults, *options]).view_as(StandardOptions).runner
        runner = _ALIASES.get(named.lower().removesuffix("runner"), named)
        create_runner(runner)
        if runner == _DASK and not any("--dask_npartitions" in option for option in options):
            defaults.append("--dask_partition_size=1")  # or one worker does it all
        parsed = PipelineOptions([*defaults, *options, f"--runner={runner}"])
        parsed.get_all_options()
    except SystemExit:
        raise InputError(f"Beam does not accept these options: {shlex.join(options)}") from None
    except (ImportError, ValueError) as error:
        raise InputError(f"Beam cannot use {shlex.join(options)}: {error}") from None
    return parsed


def build(pipeline: beam.Pipeline, job: PrepJob) -> None:
    """One chain, whose elements only describe work."""
    # Dask keeps the number of partitions with which a chain starts.
    lanes = min(max(4, job.bytes // _LANE_BYTES), 512)
    chain = pipeline | "Start" >> beam.Create([(0, lane) for lane in range(lanes)], reshuffle=False)
    for number, step in enumerate(job.steps, 1):
        name = f"{step.name} ({number})"
        chain = (
            chain
            | f"Wait to {name}" >> beam.GroupByKey()
            | f"Plan to {name}" >> beam.FlatMap(_guarded, _plan, step, job.errors)
            | f"Spread to {name}" >> beam.GroupByKey()
            | name.capitalize() >> beam.FlatMap(_guarded, _do, step, job.errors)
        )


def _guarded(group: Any, work: Callable[[Step, Any], Keyed], step: Step, errors: Errors) -> Keyed:
    """Do one group's work on a worker, and leave any error where the driver finds it."""
    retries.expect(step.work_dir.folder)
    try:
        return work(step, group[1])
    except Exception as error:
        errors.report(error)
        raise RuntimeError(hidden(traceback.format_exc())) from None  # runners log it, and retry


def _plan(step: Step, _: Iterable[Any]) -> Keyed:
    return list(enumerate(step.items())) or [(0, None)]  # the chain must go on


def _do(step: Step, items: Iterable[Any]) -> Keyed:
    for item in items:
        if item is not None:
            step.do(item)
    return [(0, 0)]
