"""Exports a checkpoint as a `transformers` folder with its card, and a model as ONNX or GGUF."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

from data_prep.corpus.conversations import chat_in
from data_prep.errors import InputError
from data_prep.io import ownership, scratch, storage
from data_prep.tokenizer import folder as tokenizers
from pipeline import display
from pipeline.recipe.file_keys import file_settings
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from pipeline.run.folder import RunFolder
from training.checkpoint import checkpoints, imported
from training.checkpoint.checkpoints import Checkpoint
from training.checkpoint.mean import MeanCheckpoint
from training.eval.benchmarks import ZERO_SHOT
from training.export import huggingface, usage
from training.export.importing import read_model
from training.export.model import BenchmarkScore, History, TrainedModel, TrainedRows, model_card
from training.families import family_of, foreign, trained_as
from training.optim.schedule import phase_at
from training.trackers.metrics import last_record

_SHIPPED = ownership.Folder(
    r"model\.(gguf|onnx(\.data)?)|(tokenizer_)?config\.json|tokenizer\.json", lambda url: False
)


def export_final(recipe: Recipe, run: RunFolder) -> None:
    """Write the last or the best step's model into the run. One that was there is kept."""
    if run.has_model:
        aside = run.new_superseded()
        huggingface.FOLDER.move(run.model, aside.model)
        display.note(f"The model of an earlier step is now in {run.show(aside.model)}.")
    _write(recipe, run, run.checkpoint(run.final_step(recipe.train.steps)), run.model)


def _check_is_new(to: str) -> None:
    was_interrupted = storage.exists(storage.join(to, ownership.UNFINISHED))
    if storage.kind(to) == "file" or (storage.names(to) and not was_interrupted):
        raise InputError(f"--to {to} is there already and not empty. Choose a new folder.")


def export_step(run: RunFolder, step: int | Sequence[int] | None, to: str) -> int:
    """Export a chosen checkpoint, the mean of several, or else that of `model/`.

    A run that has not ended gives its newest valid checkpoint. Returns the last step among them.
    """
    recipe, steps = run.recipe(), [step] if isinstance(step, int) else sorted(step or ())
    _check_is_new(to)
    target = storage.absolute(to) + "/"
    is_its_model = target == f"{run.model}/" and len(steps) < 2  # which stands for one step
    if any(target.startswith(f"{part}/") for part in run.parts) and not is_its_model:
        raise InputError(f"--to {to} is a place that the run itself uses. Choose a new folder.")
    final = run.final_step(recipe.train.steps)
    if not steps and final < run.saved_step:  # an earlier step was the best
        steps = [final]
    saved = (
        _chosen(run, steps) if steps else checkpoints.latest_valid(run.checkpoints, display.note)
    )
    if not saved:
        raise InputError(f"{run.shown} has no checkpoint yet. Train it first.")
    _write(recipe, run, saved, to)
    return saved.step


def _chosen(run: RunFolder, steps: Sequence[int]) -> Checkpoint:
    """The checkpoint of one step, or the mean of those of several, which are in order."""
    if twice := [step for step, following in pairwise(steps) if step == following]:
        raise InputError(f"--step {twice[0]} is given more than once. Give each step once.")
    members = list(map(run.checkpoint, steps))
    if len(members) == 1:
        members[0].verify()
        return members[0]
    for member in members:  # each weight is checked as it is read
        member.verify(sizes_only=True)
    phases = reached(run.recipe())
    if len({phase_at(phases, max(step, 1)).rope_base for step in steps}) > 1:
        display.note("Warning: these steps have different rotary bases. The mean takes the last.")
    return MeanCheckpoint.of(members)


@contextmanager
def at_steps(model: str, steps: Sequence[int] | None) -> Iterator[str]:
    """A MODEL as it is, or else a temporary export of these steps of its run."""
    if not steps:
        yield model
        return
    run = RunFolder.at(model)
    if not storage.exists(run.recipe_file):
        raise InputError(f"--step needs a run's folder, and {run.shown} is none")
    with scratch.folder() as work:
        export_step(run, steps, folder := f"{work}/step-{max(steps)}")
        yield folder


def add_scores(recipe: Recipe, run: RunFolder, scores: dict[str, Any]) -> None:
    """Put the final model's scores on its card, unless the user has changed that."""
    step = run.final_step(recipe.train.steps)
    if step not in checkpoints.steps_in(run.checkpoints):
        return
    saved = run.checkpoint(step)
    url = storage.join(run.model, huggingface.CARD)
    before, after = (model_card(_model(recipe, run, saved, each)) for each in ({}, scores))
    if storage.exists(url) and storage.read(url) == before.encode():
        storage.write(url, after)


def rows_at(recipe: Recipe, step: int) -> TrainedRows:
    """What the model has been trained on when it leaves a step."""
    phases = [phase for phase in reached(recipe) if phase.from_step <= max(step, 1)]
    seq_len = max(phase.data.seq_len for phase in phases)
    parent = recipe.imported if recipe.model.init and not recipe.model.reset else None
    return TrainedRows(
        seq_len=seq_len,
        trained_len=max(seq_len, parent.length if parent else 0),
        positions=max(seq_len, recipe.architecture().positions),
        mask_documents=recipe.data.mask_documents,
        objective=recipe.objective.model_dump(exclude={"noiser"}),
    )


def _write(recipe: Recipe, run: RunFolder, saved: Checkpoint, folder: str) -> None:
    scored_step = run.exported_step or run.final_step(recipe.train.steps)
    is_scored = saved.step == scored_step and folder != run.model
    model = _model(recipe, run, saved, run.results().get("scores", {}) if is_scored else {})
    if storage.absolute(folder) == run.model:
        run.record_export(saved.step)
    mappings = family_of(model.family).exporter(model.arch).mappings(model.arch)
    with checkpoints.read_ahead(saved, [mapping.ours for mapping in mappings]) as weight:
        huggingface.write(replace(model, weight=weight), folder)


def _model(
    recipe: Recipe, run: RunFolder, saved: Checkpoint, scores: dict[str, Any]
) -> TrainedModel:
    vocabulary = tokenizers.vocabulary(run.tokenizer)
    lengths = recipe.task.model_dump(include={"stride", "answer_len", "target_len", "languages"})
    rows, phase = rows_at(recipe, saved.step), phase_at(reached(recipe), max(saved.step, 1))
    arch = replace(recipe.architecture(vocabulary), projection=None, trained_len=rows.trained_len)
    if arch.rope_base or arch.buckets:  # it takes this phase's rotary base, and room for its rows
        arch = replace(arch, rope_base=phase.rope_base or arch.rope_base, positions=rows.positions)
    return TrainedModel(
        family=foreign.plain_name(recipe.model.family),
        trained_as=trained_as(recipe.model.family, recipe.objective),
        arch=arch,
        weight=saved.weight,
        tokenizer=run.tokenizer,
        history=_history(recipe, run, saved, scores),
        task_settings=lengths | {"seq_len": recipe.data.seq_len} if recipe.score_names else None,
        generation=jobs.search(recipe, vocabulary),
        usage=_usage(recipe, run, saved.step),
        rows=rows,
        is_made_by_muon=run.is_made_by_muon,
    )


def _usage(recipe: Recipe, run: RunFolder, step: int) -> usage.Usage:
    """That of the model which the run began from, and of any conversations up to this step."""
    kept = imported.usage(run.init) if recipe.imported else {}
    begun = {p.shards_name: p for p in reached(recipe) if p.from_step <= max(step, 1)}
    for folder in (phase.folder(run).tokenizer for phase in begun.values()):
        if template := tokenizers.chat_template(folder):
            # A task's stop tokens are among what it has kept.
            stops = [] if recipe.task.name else chat_in(folder, template).stops
            return usage.with_chat(kept, template, stops)
    return kept


def _history(recipe: Recipe, run: RunFolder, saved: Checkpoint, scores: dict[str, Any]) -> History:
    record = last_record(run.metrics, saved.step)
    record = record if record.get("step") == saved.step else {}
    mean_of = [each.step for each in saved.members] if isinstance(saved, MeanCheckpoint) else []
    if mean_of:  # all that the run measured belongs to other weights
        record, scores = {}, {}
    phase = phase_at(reached(recipe), max(saved.step, 1))
    return History(
        step=saved.step,
        steps=recipe.train.steps,
        batch_size=phase.batch_size,
        seq_len=phase.data.seq_len,
        tokens_seen=saved.tokens_seen,
        held_out_loss=record.get("valid_loss"),
        bits_per_byte=record.get("bits_per_byte"),
        benchmarks={
            name: BenchmarkScore(
                record[name], *(record.get(f"{name}_{key}") for key in BenchmarkScore._fields[1:])
            )
            for name in ZERO_SHOT
            if name in record
        },
        started_at_random=not (recipe.imported and imported.names(run.init)),
        had_teacher=bool(recipe.imported_teacher),
        scores=scores,
        mean_of=mean_of,
        task=recipe.task.name,
    )


def ship(
    model: str, form: str, int8: bool, steps: Sequence[int] | None, keys: Sequence[str], to: str
) -> dict[str, Any]:
    """Export as ONNX or GGUF. The files reach their folder only once they are checked."""
    _check_is_new(to)
    with at_steps(model, steps) as model, scratch.folder() as folder:
        if form == "onnx":
            figures = _onnx(model, int8, keys, folder)
        else:
            from training.export import gguf

            figures = gguf.write(model, int8, folder, display.note)
        _SHIPPED.begin(to)
        for name in os.listdir(folder):
            storage.copy(f"{folder}/{name}", storage.join(to, name))
        _SHIPPED.finish(to)
    display.note(f"The model is in {storage.join(to, f'model.{form}')}.")
    return {"model": to, "format": str(form)} | figures


def _onnx(model: str, int8: bool, keys: Sequence[str], folder: str) -> dict[str, Any]:
    from training.eval import shipped, tasks  # they load torch
    from training.export import onnx

    head = read_model(model)[1].head
    examples = None
    if keys:
        if not head:
            raise InputError(f"{keys[0]} is for scoring, and {model} is not fine-tuned")
        data, task = file_settings(head.task, "", keys, also=["data.valid"])
        if not data.valid:
            raise InputError(f"{keys[0]} needs data.valid=FILE, the examples to score on")
        data = data.model_copy(update={"input": data.valid})
        examples = tasks.read_examples(model, "data.valid", data, task, display, True)
    with display.bar("Exporting") as update:
        update(0, None, "tracing the model")
        onnx.write(model, int8, folder)
        update(1, 1, "traced")
    figures = shipped.compare(model, folder, int8, examples, display)
    display.note(_side_by_side(figures))
    return figures


def _side_by_side(figures: dict[str, Any]) -> str:
    sides = figures["original"], figures["onnx"]
    rows = [
        ["", "Original", "ONNX", ""],
        ["Size, MB", *(f"{side['bytes'] / 1e6:,.1f}" for side in sides), ""],
        [
            f"Latency, ms for {figures['tokens']} tokens",
            *(f"{side['latency_ms']:,.2f}" for side in sides),
            f"{figures['speedup']:.2f} times as fast",
        ],
    ]
    for name in sides[0].get("scores", ()):
        scores = (side["scores"][name] for side in sides)
        rows.append([name, *("-" if each is None else f"{each:.2f}" for each in scores), ""])
    error = f"Its outputs differ from the original's by {figures['error']:.2g} of their size."
    return f"{display.columns(rows)}\n{error}"
