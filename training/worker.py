"""A worker's entry point. Importing it loads no torch."""

from data_prep.io import retries
from training.job import Job, Place


def work(job: Job, place: Place) -> None:
    from training.distributed.group import joined

    retries.expect(job.checkpoints)
    with joined(place) as device:
        # DeepSpeed picks its device when it is imported, so that comes after joining.
        from training import loop
        from training.trainer import Trainer

        loop.run(Trainer(job, place, device))


def time_steps(jobs: dict[str, Job], place: Place) -> None:
    from training import trial
    from training.distributed.group import joined

    with joined(place) as device:
        trial.time_steps(jobs, place, device)


def time_all_reduce(place: Place) -> None:
    from training import trial
    from training.distributed.group import joined

    with joined(place) as device:
        trial.time_all_reduce(place, device)
