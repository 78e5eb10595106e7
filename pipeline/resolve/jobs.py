"""The plain settings that `training` takes, and how they follow from a complete recipe."""

from dataclasses import replace
from typing import Any

from data_prep.io.run_paths import RunPaths
from data_prep.objectives.base import Vocabulary
from data_prep.shards.manifest import Manifest
from data_prep.tasks.base import CHAT, TASKS
from data_prep.tasks.storing import TEACHER
from pipeline.recipe.phases import in_phase, reached
from pipeline.recipe.schema import Recipe
from pipeline.run import resume_overrides
from pipeline.run.folder import RunFolder, ranking_of
from training.checkpoint import imported
from training.job.train_job import Mix, Scoring, Teacher, TrainJob
from training.parallel.split import Layout
from training.perf.memory import Worker


def train_job(recipe: Recipe, run: RunPaths, manifest: Manifest, resume: int = 0) -> TrainJob:
    """What each worker is told, to train on these shards from this step on."""
    arch = recipe.architecture(manifest.vocabulary)
    schedule = resume_overrides.schedule(run, reached(recipe))
    weights = imported.names(run.init) if arch.source_layers else ()
    is_extended, frozen_steps = recipe.tokenizer.extend and recipe.model.init, 0
    if weights and "source_tokens" not in weights:  # a new encoder before a trained model
        frozen_steps = int(recipe.task.frozen_share * (schedule.first_steps or recipe.train.steps))
    return TrainJob(
        arch=arch,
        objective=recipe.objective,
        train=recipe.train,
        seq_len=recipe.data.seq_len,
        seed=recipe.seed,
        data_seed=recipe.data.seed,
        shards=run.shards,
        checkpoints=run.checkpoints,
        schedule=schedule,
        init=run.init if recipe.imported else None,
        resume=resume,
        teacher=teacher_of(recipe, is_stored=TEACHER in manifest.splits["train"]),
        frozen_steps=frozen_steps,
        first_new_piece=imported.first_new_piece(run.init) if is_extended else None,
        mask_documents=recipe.data.mask_documents,
        is_chat=recipe.task.name == CHAT,
        unlikelihood=recipe.task.unlikelihood,
        parallel=recipe.parallelism,
        mix=Mix(recipe.data.weights, share) if (share := recipe.data.source_share) else None,
        hang_timeout=recipe.cluster.hang_timeout,
    )


def whole_job(recipe: Recipe, run: RunFolder, manifest: Manifest, resume: int) -> TrainJob:
    """The `train_job` with its phases, and with what its evaluations need."""
    model, ranking = recipe.model, ranking_of(recipe)
    is_changed = model.reset or recipe.task.name or recipe.teacher or recipe.tokenizer.extend
    scoring = Scoring(recipe.task, recipe.data.language, search(recipe, manifest.vocabulary))
    return replace(
        train_job(recipe, run, manifest, resume),
        phases=tuple(phase.for_workers(run) for phase in reached(recipe)),
        tokenizer=run.tokenizer,
        is_scored_first=bool(model.init and not is_changed),
        scoring=scoring if recipe.score_names else None,
        ranking=ranking,
        best=run.best_so_far(ranking, resume) if recipe.train.exports_best else None,
        steered_at=resume_overrides.last_asked(run),
    )


def teacher_of(recipe: Recipe, is_stored: bool = False) -> Teacher | None:
    arch, run = recipe.imported_teacher, RunPaths.at(recipe.out)
    logits = run.logits if recipe.stores_logits else None
    return Teacher(run.teacher, arch, recipe.distill, is_stored, logits) if arch else None


def search(recipe: Recipe, vocabulary: Vocabulary) -> dict[str, Any] | None:
    """The `generation_config.json` of a model that is fine-tuned to write."""
    task = recipe.task
    if not (task.name and TASKS[task.name].writes):
        return None
    has_encoder = bool(recipe.architecture(vocabulary).encoder_layers)
    usual_no_repeat = 3 if has_encoder and task.name == "summarize" else 0
    config = {
        "num_beams": task.beams or (4 if has_encoder else 1),
        "no_repeat_ngram_size": usual_no_repeat if task.no_repeat is None else task.no_repeat,
        "max_new_tokens": task.longest_target(recipe.data.seq_len, one_stack=not has_encoder),
        "eos_token_id": vocabulary.eos,
        "pad_token_id": vocabulary.pad,
    }
    if has_encoder:
        config["decoder_start_token_id"] = vocabulary.decoder_start
        config["forced_bos_token_id"] = None if vocabulary.tags else vocabulary.bos
    return config


def worker(
    recipe: Recipe,
    device: str,
    precision: str,
    node_size: int,
    vocabulary: Vocabulary | None = None,
) -> Worker:
    """One of a run's workers in its largest phase, for estimates. `precision` stands for `auto`."""
    own, teacher = in_phase(recipe), teacher_of(recipe)
    layout = Layout(own.cluster.workers, own.parallelism, node_size)
    precision = precision if own.train.precision == "auto" else own.train.precision
    arch, seq_len = own.architecture(vocabulary), own.data.seq_len
    return Worker(arch, own.train, layout, device, precision, seq_len, own.objective, teacher)
