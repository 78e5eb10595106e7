"""The commands that show a run or a file."""

from typing import Annotated

import typer

from pipeline.cli.options import Json, Run, answer_json


def inspect(
    run: Run,
    count: Annotated[int, typer.Option("-n", min=0, help="How many examples.")] = 3,
    as_json: Json = False,
) -> None:
    """Show noised examples, and the corpus's counts."""
    from rich.console import Console

    from pipeline.report import examples as inspecting
    from pipeline.run import folder as run_folder

    folder = run_folder.RunFolder.at(run)
    examples = inspecting.examples(folder, count)
    answer_json(examples, as_json)
    if not as_json:
        inspecting.show(folder, examples, Console(highlight=False))


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Several are compared.")],
    to: Annotated[
        str | None, typer.Option(metavar="FILE", help="RUN/report.html by default.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a page with a run's curves, restarts and data."""
    from pipeline import display
    from pipeline.report import page

    written = page.write(runs, to)
    display.Display().note(f"The report is {written}.")
    answer_json({"report": written}, as_json)
