"""The training loop, as each worker runs it."""

import math
import time

from data_prep.errors import RunError
from training.checkpoint import state
from training.checkpoint.state import Saver
from training.data.loader import prefetch
from training.job.best import STOPPED
from training.job.events import StepFinished
from training.worker.evaluation import Evaluator
from training.worker.trainer import Trainer

# fp16 halves its loss scale at each skipped step, and may need a run of them to find it.
_MAX_SKIPS = {"fp32": 5, "bf16": 5, "fp8": 5, "fp16": 20}


def run(trainer: Trainer) -> None:
    job, context = trainer.job, trainer.context
    train = job.train
    progress = state.restore(trainer.engine, job, context)
    steps = range(progress.step + 1, train.last_step + 1)
    trainer.note(_describe(trainer, steps.start))
    evaluator = Evaluator(trainer)
    before = evaluator.evaluate(1) if job.is_scored_first and 1 in steps else None
    streak, best = 0, job.best

    with Saver(trainer.engine, job, context) as saver:
        began = time.perf_counter()
        for step, batch in zip(steps, prefetch(trainer.local_batch, steps), strict=True):
            fetched = time.perf_counter()
            record = trainer.step(step, batch, lambda: (context.must_leave(), saver.overdue()))
            seconds = time.perf_counter() - began
            tokens = record.pop("tokens")
            leave, overdue = record.pop("signals")

            streak = streak + 1 if math.isnan(record["grad_norm"]) else 0
            progress.step = step
            progress.tokens_seen += tokens
            progress.skipped += bool(streak)
            record |= {
                "tokens_seen": progress.tokens_seen,
                "tokens_per_s": round(tokens / seconds, 1),
                "utilisation": round(trainer.utilisation(step, tokens / seconds), 4),
                "step_s": round(seconds, 6),
                "data_wait_s": round(fetched - began, 6),
                "skipped": progress.skipped,
            }
            if train.evaluates_at(step):
                record |= evaluator.evaluate(step)
            if best and best.counts(record):
                best = best.after(record)
                record |= best.record
                if best.is_out_of(train.patience) and step < train.steps:
                    record[STOPPED] = leave = True
            if step == 1 and before:
                record["before"] = before
            if not context.rank:
                context.emit(StepFinished(record), is_step=True)
            if streak >= _MAX_SKIPS[trainer.precision]:
                raise RunError(
                    f"the gradient was not finite in {streak} steps in a row, up to step {step}, "
                    f"in {trainer.precision}. Go on with a lower resume.lr, or with resume.skip."
                )
            is_due = leave or overdue or train.saves_at(step)
            if is_due or (best and best.step == step):
                saver.save(progress, is_provisional=not is_due)
            if leave:
                break
            began = time.perf_counter()


def _describe(trainer: Trainer, step: int) -> str:
    job, split = trainer.job, trainer.loader(step).split
    device = "GPU" if trainer.device.type == "cuda" else "CPU"
    count = trainer.context.world_size
    workers = "workers" if count > 1 else "worker"
    compiled = ", compiled" if trainer.compiled else ""
    group = job.parallel.row_workers
    each = f"for each group of {group}" if group > 1 else "each"
    return (
        f"Training {job.arch.parameters_in_words} on {count} {device} {workers}: "
        f"{trainer.precision}, ZeRO {trainer.engine.stage}, {split.accumulation} × {split.size} "
        f"sequences {each}{compiled}."
    )
