"""The training stage, as the driver sees it."""

from functools import partial
from typing import Any

from cluster.connection import connected
from cluster.settings import ClusterError, WorkerError
from data_prep import host
from data_prep.errors import InputError, RunError
from data_prep.manifest import Manifest
from pipeline import capacity
from pipeline.display import Display
from pipeline.recipe import Recipe
from pipeline.run_folder import RunFolder
from training import checkpoint
from training.job import Job
from training.worker import work


def job_of(recipe: Recipe, run: RunFolder, manifest: Manifest, resume: int = 0) -> Job:
    return Job(
        arch=recipe.architecture(manifest.vocabulary),
        objective=recipe.objective,
        train=recipe.train,
        seq_len=recipe.data.seq_len,
        seed=recipe.seed,
        shards=run / "shards",
        checkpoints=run / "checkpoints",
        metrics=run / "metrics.jsonl",
        init=run / "init" if recipe.imported else None,
        resume=resume,
    )


def train(recipe: Recipe, run: RunFolder, display: Display) -> int:
    """Train what is left, and return the step of the newest checkpoint."""
    manifest = Manifest.load(run / "shards")
    saved = checkpoint.newest_sound(run / "checkpoints", display.note)
    step = saved.step if saved else 0
    if step >= recipe.train.last_step:
        return step
    if saved and saved.shards != manifest.digest:
        raise InputError(
            f"the shards in {run.shown} are not those that its checkpoints learnt from. "
            "Restore the corpus and delete the shards folder, or choose another out=."
        )
    manifest.verify(run / "shards")
    capacity.check(recipe, manifest.vocabulary)
    if saved:
        display.note(f"Resuming from step {step}.")
    _note_passes(recipe, manifest, display)
    _launch(job_of(recipe, run, manifest, step), recipe, display)
    return recipe.train.last_step


def _note_passes(recipe: Recipe, manifest: Manifest, display: Display) -> None:
    passes = recipe.train.steps * recipe.train.batch_size / manifest.splits["train"]["rows"]
    if recipe.objective.noisy and not recipe.objective.online and passes > len(manifest.train):
        display.note(
            f"Training makes {passes:.1f} passes and outlasts data.noised_copies="
            f"{len(manifest.train)}, so noise will repeat. objective.online=true avoids that."
        )


def _launch(job: Job, recipe: Recipe, display: Display) -> None:
    cluster, train = capacity.placement(recipe.cluster), recipe.train
    with display.bar("Training") as update:
        update(0, None, "starting the workers")
        held_out = ""

        def receive(event: dict[str, Any]) -> None:
            nonlocal held_out
            if "note" in event:
                return display.note(event["note"])
            record = event["step"]
            if "valid_loss" in record:
                held_out = f", held-out {record['valid_loss']:.3f}"
            skipped = f", {record['skipped']} skipped (gradient not finite)" * bool(
                record["skipped"]
            )
            update(
                record["step"],
                train.last_step,
                f"step {record['step']}/{train.steps}, loss {record['loss']:.3f}"
                f"{held_out}, {record['tokens_per_s']:,.0f} tokens/s{skipped}",
            )

        try:
            with connected(cluster.address, host.cores(), cluster.workers) as environment:
                from cluster import workers

                environment |= capacity.worker_environment(cluster)
                workers.run(
                    partial(work, job), cluster, environment, receive, RunFolder.at(recipe.out).url
                )
        except ClusterError as error:
            raise InputError(str(error)) from None
        except WorkerError as error:
            raise RunError(f"{error}. The same command goes on from the last checkpoint.") from None
