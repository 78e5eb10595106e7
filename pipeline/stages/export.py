"""The last stage: a checkpoint as a `transformers` folder, with its model card."""

from collections.abc import Callable
from typing import Any

from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.io.run_paths import RunPaths
from data_prep.objectives.base import Vocabulary
from data_prep.tasks.registry import TASKS
from data_prep.tokenizer import folder as tokenizers
from pipeline.resolve.settings import Training
from pipeline.run.folder import RunFolder
from training.architecture import Architecture
from training.checkpoint import checkpoints, imported
from training.checkpoint.checkpoints import Checkpoint
from training.checkpoint.read_ahead import read_ahead
from training.eval.zero_shot import ZERO_SHOT
from training.export import FORMATS, huggingface
from training.export.model import History, TrainedModel
from training.families import FAMILIES, trained_as
from training.trackers.metrics import last_record


def export_final(training: Training, run: RunFolder, note: Callable[[str], None]) -> None:
    """Write the last step's model into the run. A model that was exported there is kept."""
    if run.has_model:
        aside = RunPaths.at(run.new_superseded())
        huggingface.FOLDER.move(run.model, aside.model)
        note(f"The model of an earlier step is now in {run.show(aside.model)}.")
    _write(training, run, run.checkpoint(training.train.steps), run.model)


def export_step(run: RunFolder, step: int | None, to: str, note: Callable[[str], None]) -> int:
    """Export a chosen checkpoint, or the newest valid one, and return its step."""
    training = Training.of(run.recipe())
    was_interrupted = storage.exists(storage.join(to, ownership.UNFINISHED))
    if storage.kind(to) == "file" or (storage.names(to) and not was_interrupted):
        raise InputError(f"--to {to} is there already and not empty. Choose a new folder.")
    target = storage.absolute(to) + "/"
    if any(target.startswith(f"{part}/") for part in run.parts) and target != f"{run.model}/":
        raise InputError(f"--to {to} is a place that the run itself uses. Choose a new folder.")
    if step is None:
        saved = checkpoints.latest_valid(run.checkpoints, note)
    else:
        saved = run.checkpoint(step)
        saved.verify()
    if not saved:
        raise InputError(f"{run.shown} has no checkpoint yet. Train it first.")
    _write(training, run, saved, to)
    return saved.step


def _write(training: Training, run: RunFolder, saved: Checkpoint, folder: str) -> None:
    vocabulary = tokenizers.vocabulary(run.tokenizer)
    arch = training.architecture_at(saved.step, vocabulary)
    lengths = training.task.model_dump(include={"stride", "answer_len", "target_len", "languages"})
    writes = training.task.name and TASKS[training.task.name].writes
    mappings = FAMILIES[training.model.family].exporter(arch).mappings(arch)
    with read_ahead(saved, [mapping.ours for mapping in mappings]) as weight:
        model = TrainedModel(
            family=training.model.family,
            trained_as=trained_as(training.model.family, training.objective),
            arch=arch,
            weight=weight,
            tokenizer=run.tokenizer,
            history=_history(training, run, saved),
            task_settings=lengths | {"seq_len": training.seq_len} if arch.head else None,
            generation=_search(training, arch, vocabulary) if writes else None,
            usage=imported.usage(run.init) if training.imported and not arch.head else {},
        )
        FORMATS["transformers"](model, folder)


def _history(training: Training, run: RunFolder, saved: Checkpoint) -> History:
    record = last_record(run.metrics, saved.step)
    record = record if record.get("step") == saved.step else {}
    phase = training.phase_at(saved.step)
    return History(
        step=saved.step,
        steps=training.train.steps,
        batch_size=phase.batch_size,
        seq_len=phase.data.seq_len,
        tokens_seen=saved.tokens_seen,
        held_out_loss=record.get("valid_loss"),
        bits_per_byte=record.get("bits_per_byte"),
        benchmarks={
            name: (record[name], record[f"{name}_stderr"]) for name in ZERO_SHOT if name in record
        },
        started_at_random=not (training.imported and imported.names(run.init)),
        had_teacher=bool(training.teacher),
    )


def _search(training: Training, arch: Architecture, vocabulary: Vocabulary) -> dict[str, Any]:
    """The `generation_config.json` of a model that was fine-tuned to write."""
    task = training.task
    has_encoder = bool(arch.encoder_layers)
    usual_no_repeat = 3 if has_encoder and task.name == "summarize" else 0
    search = {
        "num_beams": task.beams or (4 if has_encoder else 1),
        "no_repeat_ngram_size": usual_no_repeat if task.no_repeat is None else task.no_repeat,
        "max_new_tokens": task.longest_target(training.seq_len, one_stack=not has_encoder),
        "eos_token_id": vocabulary.eos,
        "pad_token_id": vocabulary.pad,
    }
    if has_encoder:
        search["decoder_start_token_id"] = vocabulary.decoder_start
        search["forced_bos_token_id"] = None if vocabulary.tags else vocabulary.bos
    return search
