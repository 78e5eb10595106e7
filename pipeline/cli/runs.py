"""The commands that make a run."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from data_prep.errors import InputError
from data_prep.io.secrets import hidden_in
from pipeline import display
from pipeline.cli.options import TASKS, Json, Overrides, RecipeName, Words, answer, answer_json

if TYPE_CHECKING:
    from pipeline.recipe.schema import Recipe


def run(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Do every unfinished stage, from text to model.

    The stages are the tokenizer, shards, training and export. The same line again resumes.
    """
    from pipeline.resolve import defaults, request
    from pipeline.stages import chain

    if stages := request.stages(recipe, overrides or ()):
        answer_json(chain.run(stages), as_json)
    else:
        _run(defaults.load(recipe, overrides or ()), as_json)


def _run(recipe: "Recipe", as_json: bool, reads_data: bool = True) -> None:
    from pipeline.resolve.run import ResolvedRun
    from pipeline.stages import run as stages

    answer_json(stages.run(ResolvedRun(recipe, reads_data)), as_json)


def distill(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Train a small student of teacher=MODEL."""
    from pipeline.resolve import defaults

    _run(defaults.derive(defaults.student_tree(recipe, overrides or ())), as_json)


def finetune(
    task: Annotated[str, Argument(metavar="TASK", help=f"{TASKS}.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Fine-tune model.init=MODEL on data.train=FILE, score it on data.valid=FILE, and export."""
    from pipeline.resolve import defaults

    _run(defaults.derive(defaults.task_tree(task, overrides or ())), as_json)


def prepare(
    recipe: RecipeName,
    overrides: Overrides = None,
    sample: int | None = Option(
        None, metavar="N", min=1, help="Only show what cleaning does to N documents."
    ),
    as_json: Json = False,
) -> None:
    """Make the tokenizer and the shards. Options after -- go to Beam."""
    from pipeline.resolve import defaults
    from pipeline.resolve.run import ResolvedRun
    from pipeline.stages import funnel
    from pipeline.stages import run as stages

    words = overrides or []
    first_option = next((n for n, word in enumerate(words) if word.startswith("-")), len(words))
    keys, for_beam = words[:first_option], words[first_option:]
    if sample and for_beam:
        raise InputError(f"{for_beam[0]} is for Beam, which --sample does not use")
    loaded = defaults.load(recipe, keys)
    if sample:
        found = funnel.of_sample(loaded, sample)
        answer(hidden_in(found), as_json, funnel.describe(found))
    else:
        answer_json(stages.prepare(ResolvedRun(loaded), for_beam), as_json)


def train(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Train on prepared shards, and export."""
    from pipeline.resolve import defaults
    from pipeline.run import branch

    loaded = defaults.load(recipe, overrides or ())
    if not branch.source(loaded.out, loaded.resume).has_shards:
        raise InputError(f"out={loaded.out} has no shards. Use `lacuna prepare` or `lacuna run`.")
    _run(loaded, as_json, reads_data=False)


def sweep(
    recipe: RecipeName,
    overrides: Overrides = None,
    over: Annotated[
        Words, Option(metavar="KEY=A,B...", help="A key's values. Repeat it for a grid.")
    ] = None,
    seeds: int = Option(1, metavar="N", min=1, help="Runs of each setting, for standard errors."),
    as_json: Json = False,
) -> None:
    """Run a recipe with each of a key's values, and rank the results."""
    from pipeline.studies import sweep as sweeps

    if not over and seeds == 1:
        raise InputError("name what to vary, as in --over train.lr=0.01,0.02 or --seeds 3")
    rows = sweeps.sweep(recipe, overrides or (), over or (), seeds)
    _conclude(rows, as_json, sweeps.describe(rows))


def forecast(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Forecast a run's held-out loss from small runs, for at most a fifth of its budget."""
    from pipeline.studies import forecast as forecasts

    result = forecasts.forecast(recipe, overrides or ())
    _conclude(result, as_json, forecasts.describe(result))


def mix(
    recipe: RecipeName,
    overrides: Overrides = None,
    trials: int | None = Option(None, metavar="N", help="Small runs; four for each source."),
    size: float | None = Option(None, metavar="SHARE", help="A trial's share of the run's FLOPs."),
    as_json: Json = False,
) -> None:
    """Find the weights of data.input that are best for data.valid=FILE, from small runs."""
    from pipeline.studies import mix as mixes

    result = mixes.mix(recipe, overrides or (), trials, size)
    _conclude(result, as_json, mixes.describe(result))


def _conclude(result: object, as_json: bool, text: str) -> None:
    """Print a study's result. Beside JSON, the text still goes to stderr."""
    if as_json:
        display.note(text)
        answer_json(result, as_json)
    else:
        answer(result, as_json, text)
