"""The commands that use a trained model."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline import process
from pipeline.cli.options import TASKS, Json, Model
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
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys of data and task.")
    ] = None,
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
    from pipeline.recipe.schema import scoring_settings
    from pipeline.resolve import defaults
    from training.eval import tasks

    defaults.check_task(task, (*registry.TASKS, *BENCHMARKS))
    data, settings = scoring_settings(task, file, overrides or ())
    if task not in BENCHMARKS:
        scores = tasks.evaluate(model, data, settings, predictions, Display())
    elif predictions:
        raise InputError(f"eval {task} makes no predictions. `lacuna generate` does.")
    else:
        scores = BENCHMARKS[task].score(task, model, data, settings, Display(), _pretraining(model))
    process.answer(json.dumps(scores) if as_json else tasks.describe(scores, "\n"))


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
