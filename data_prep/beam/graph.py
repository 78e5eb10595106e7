"""The Beam graph: one chain, whose elements only describe work."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam

from data_prep import retries
from data_prep.job import Job, ShardWork


def build(pipeline: beam.Pipeline, job: Job) -> None:
    # Runners deal keys out in turn, so large parts go first.
    parts = sorted(range(len(job.parts)), key=lambda i: -sum(s.size for s in job.parts[i]))
    (
        pipeline
        | "List parts" >> beam.Create(list(enumerate(parts)), reshuffle=False)
        | "Spread parts" >> beam.GroupByKey()
        | "Tokenize" >> beam.FlatMap(_step, _tokenize, job)
        | "Wait for all parts" >> beam.GroupByKey()
        | "Plan shards" >> beam.FlatMap(_step, _plan, job)
        | "Spread shards" >> beam.GroupByKey()
        | "Pack, noise and write" >> beam.FlatMap(_step, _write, job)
    )


def _step(group: Any, work: Callable[[Job, Any], list[Any]], job: Job) -> Iterable[tuple[int, Any]]:
    retries.expect(job.folder)
    try:
        return work(job, group[1])
    except Exception as error:
        job.report(error)
        raise


def _tokenize(job: Job, parts: Iterable[int]) -> list[tuple[int, None]]:
    for part in parts:
        job.tokenize(part)
    return [(0, None)]


def _plan(job: Job, _: Iterable[None]) -> list[tuple[int, tuple[Any, ...]]]:
    return [(key, tuple(work)) for key, work in enumerate(job.plan())]


def _write(job: Job, works: Iterable[tuple[Any, ...]]) -> list[Any]:
    for work in works:
        job.write(ShardWork(*work))
    return []
