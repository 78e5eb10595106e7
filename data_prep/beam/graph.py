"""The Beam graph: one chain, whose elements only describe work."""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam

from data_prep.io import retries
from data_prep.io.secrets import hidden
from data_prep.job import Errors, PrepJob
from data_prep.steps import Step

Keyed = list[tuple[int, Any]]

_LANE_BYTES = 1 << 25


def build(pipeline: beam.Pipeline, job: PrepJob) -> None:
    # Dask keeps the number of partitions with which a chain starts.
    lanes = min(max(4, job.bytes // _LANE_BYTES), 512)
    chain = pipeline | "Start" >> beam.Create([(0, lane) for lane in range(lanes)], reshuffle=False)
    for step in job.steps:
        chain = (
            chain
            | f"Wait to {step.name}" >> beam.GroupByKey()
            | f"Plan to {step.name}" >> beam.FlatMap(_guarded, _plan, step, job.errors)
            | f"Spread to {step.name}" >> beam.GroupByKey()
            | step.name.capitalize() >> beam.FlatMap(_guarded, _do, step, job.errors)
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
