"""The commands that estimate, measure and check."""

import json
from typing import Annotated

import typer

from pipeline import process
from pipeline.cli.options import (
    Json,
    Overrides,
    RecipeName,
)


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    device: Annotated[
        str | None, typer.Option(help="As h100 or a100-40; this machine's by default.")
    ] = None,
    network: Annotated[float, typer.Option(min=0.001, help="Gbit/s for each worker.")] = 100,
    as_json: Json = False,
) -> None:
    """Give a recipe's memory, arithmetic and time, without training."""
    from pipeline.resolve import defaults
    from pipeline.resolve.run import preview

    preparation, training, run = preview(defaults.load(recipe, overrides or ()))
    from pipeline.diagnostics import plan as planning

    figures = planning.plan(preparation, training, run, device, network)
    process.answer(json.dumps(figures) if as_json else planning.describe(figures))


def scale(
    recipe: RecipeName,
    overrides: Overrides = None,
    workers: Annotated[str, typer.Option(metavar="1,2,4", help="The counts to try.")] = "1,2",
    steps: Annotated[int, typer.Option(min=2, help="Timed steps of each trial.")] = 10,
    as_json: Json = False,
) -> None:
    """Measure strong and weak scaling."""
    from pipeline.resolve import defaults
    from pipeline.resolve.run import preview

    _, training, run = preview(defaults.load(recipe, overrides or ()))
    from pipeline import display
    from pipeline.diagnostics import scale as scaling

    results = scaling.scale(training, run, scaling.counts(workers), steps, display.Display())
    process.answer(json.dumps(results) if as_json else scaling.describe(results))


def doctor(
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[out=URL] [cluster.KEY=VALUE]...")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check this machine, a storage and a cluster."""
    from pipeline.diagnostics import doctor as doctoring

    checks = doctoring.examine(overrides or [])
    process.answer(json.dumps(checks) if as_json else doctoring.describe(checks))
    doctoring.conclude(checks)
