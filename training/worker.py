"""A worker's entry point. Importing it loads no torch."""

from data_prep.io import retries
from training.job import TrainJob, WorkerContext


def work(job: TrainJob, context: WorkerContext) -> None:
    from training.distributed.group import joined

    retries.expect(job.checkpoints)
    with joined(context, job.hang_timeout) as device:
        # DeepSpeed picks its device when it is imported, so that comes after joining.
        from training import loop
        from training.trainer import Trainer

        loop.run(Trainer(job, context, device))


def time_steps(jobs: dict[str, TrainJob], context: WorkerContext) -> None:
    from training import trial
    from training.distributed.group import joined

    with joined(context) as device:
        trial.time_steps(jobs, context, device)


def time_all_reduce(context: WorkerContext) -> None:
    from training import trial
    from training.distributed.group import joined

    with joined(context) as device:
        trial.time_all_reduce(context, device)
