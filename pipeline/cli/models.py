"""The commands that use a trained model."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline import process
from pipeline.cli.options import TASKS, Json, Keys, Model, answer_json
from training.eval.benchmarks import BENCHMARKS

if TYPE_CHECKING:
    from training.inference.load import Pretraining

_BENCHMARKS = ", ".join(f"{name} ({each.summary})" for name, each in BENCHMARKS.items())


def generate(
    model: Model,
    text: Annotated[str, typer.Argument(metavar="TEXT")],
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most that it adds: 40, or as its task has it.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0,
    seed: Annotated[int, typer.Option(help="For sampling.")] = 0,
    as_json: Json = False,
) -> None:
    """Continue a text, fill its <mask>, rewrite it, or do the model's task on it."""
    from training.inference.generate import generate

    output = generate(model, text, max_new_tokens, temperature, seed, _pretraining(model))
    process.answer(json.dumps(output) if as_json else output)


def evaluate(
    task: Annotated[str, typer.Argument(metavar="TASK", help=f"{TASKS}; or {_BENCHMARKS}.")],
    model: Model,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The examples; for lm, text.")],
    overrides: Keys = None,
    predictions: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write them there. FILE needs no labels then."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Score a model on a file."""
    from data_prep.errors import InputError
    from data_prep.tasks import registry
    from pipeline.display import Display
    from pipeline.launch.ray_workers import spreading
    from pipeline.recipe.schema import scoring_settings, split_cluster
    from pipeline.resolve import defaults
    from training.eval import tasks

    defaults.check_task(task, (*registry.WITH_LABELS, *BENCHMARKS))
    cluster, keys = split_cluster(overrides or ())
    data, settings = scoring_settings(task, file, keys)
    if predictions and task in BENCHMARKS:
        raise InputError(f"eval {task} makes no predictions. `lacuna generate` does.")
    with spreading(cluster) as spread:
        if task in BENCHMARKS:
            given = data, settings, Display(), _pretraining(model), spread
            scores = BENCHMARKS[task].score(task, model, *given)
        else:
            scores = tasks.evaluate(model, data, settings, predictions, Display(), spread)
    process.answer(json.dumps(scores) if as_json else tasks.describe(scores, "\n"))


def predict(
    model: Model,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The texts. It needs no labels.")],
    to: Annotated[str, typer.Option(metavar="FILE", help="A .jsonl, .csv or .parquet file.")],
    overrides: Keys = None,
    as_json: Json = False,
) -> None:
    """Label a file with a fine-tuned model, and keep its columns and its order."""
    from data_prep.io import tables
    from pipeline.display import Display
    from pipeline.launch.ray_workers import spreading
    from pipeline.recipe.schema import scoring_settings, split_cluster
    from pipeline.resolve import defaults
    from training.eval import predictions
    from training.inference import files

    cluster, keys = split_cluster(overrides or ())
    tables.writer_for(to)
    predictions.check(to, file, "--to", files.OUTPUT)
    named = [key.partition("=")[2] for key in keys if key.startswith("task.name=")]
    task = files.task_of(model, named[-1] if named else None)
    defaults.check_task(task)
    data, settings = scoring_settings(task, file, keys)
    display = Display()
    with spreading(cluster) as spread:
        counts = files.predict(model, data, settings, to, display, spread)
    display.note(
        f"{counts['examples']:,} predictions are in {to}. {counts['cut']:,} texts were cut to fit, "
        f"and {counts['left_out']:,} more records got none."
    )
    answer_json({"to": to} | counts, as_json)


def embed(
    model: Model,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The texts.")],
    to: Annotated[str, typer.Option(metavar="FILE.npy", help="It gets a row for each text.")],
    overrides: Keys = None,
    as_json: Json = False,
) -> None:
    """Write a vector for each text."""
    from data_prep.errors import InputError
    from data_prep.tasks.head import EMBED
    from pipeline.display import Display
    from pipeline.launch.ray_workers import spreading
    from pipeline.recipe.schema import scoring_settings, split_cluster
    from training.eval import predictions
    from training.inference import files

    cluster, keys = split_cluster(overrides or ())
    if not to.lower().endswith(".npy"):
        raise InputError(f"--to {to} must end in .npy")
    predictions.check(to, file, "--to", files.OUTPUT)
    data, _ = scoring_settings(EMBED, file, keys)
    display = Display()
    with spreading(cluster) as spread:
        counts = files.embed(model, data, to, display, spread)
    display.note(
        f"{counts['examples']:,} vectors of {counts['width']} numbers are in {to}. "
        f"{counts['cut']:,} texts were cut to fit, and {counts['empty']:,} were empty."
    )
    answer_json({"to": to} | counts, as_json)


def _pretraining(model: str) -> "Pretraining | None":
    """The objective and length with which a model was trained, if `model` names its run."""
    from pipeline.resolve import phases
    from pipeline.run.folder import RunFolder
    from training.inference.load import Pretraining

    run = RunFolder.at(model)
    if not (run.is_run and run.has_model):
        return None
    recipe = run.recipe()
    seq_len = max(phase.data.seq_len for phase in phases.reached(recipe))
    return Pretraining(recipe.objective, seq_len, recipe.data.mask_documents)
