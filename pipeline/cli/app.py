"""The table of commands, and how a command line is read.

Each command imports what is slow to load itself, so that help and mistakes answer at once.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from data_prep.errors import InputError
from pipeline import display, process
from pipeline.cli import inspection, jobs, models, runs
from pipeline.launch import preload

COMMANDS: dict[str, Callable[..., None]] = {
    "run": runs.run,
    "distill": runs.distill,
    "finetune": runs.finetune,
    "prepare": runs.prepare,
    "train": runs.train,
    "forecast": runs.forecast,
    "sweep": runs.sweep,
    "mix": runs.mix,
    "export": models.export,
    "generate": models.generate,
    "eval": models.evaluate,
    "predict": models.predict,
    "embed": models.embed,
    "inspect": inspection.inspect,
    "report": inspection.report,
    "plan": inspection.plan,
    "scale": inspection.scale,
    "doctor": inspection.doctor,
    "submit": jobs.submit,
    "status": jobs.status,
    "logs": jobs.logs,
    "stop": jobs.stop,
    "trust": models.trust,
    "recipes": inspection.recipes,
    "sample": inspection.write_sample,
}


class StrictCommand(TyperCommand):
    """Drops no word in silence. Typer alone keeps the last value of an option given twice."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            for option, count in Counter(given).items():
                if count > 1 and not option.multiple:
                    raise InputError(f"{option.opts[-1]} is given {count} times. Give it once.")
            rest = super().parse_args(ctx, args)
        except Exception as error:
            # Typer does not export this class. As our own error, it reaches the Python API too.
            if not hasattr(error, "format_message"):
                raise
            message = error.format_message().rstrip(".")
            raise InputError(f"{message}. See `lacuna {self.name} --help`.") from None
        # A later key overrides an earlier one, as it does a recipe's. Scripts rest on that.
        values: dict[str, str] = {}
        for word in ctx.params.get("overrides") or ():
            key, _, value = word.partition("=")
            if values.get(key, value) != value and not key.startswith("-"):
                display.note(f"{word} replaces {key}={values[key]}, which was given before it.")
            values[key] = value
        return rest


def make_app(lacuna_version: str) -> typer.Typer:
    def show_version(wanted: bool) -> None:
        if wanted:
            process.answer(lacuna_version)
            raise typer.Exit

    flag = typer.Option("--version", callback=show_version, is_eager=True, help="Show the version.")

    def options(version: Annotated[bool, flag] = False) -> None:
        pass

    app = typer.Typer(
        help="From raw text to a language model of your own.\n\n"
        "Start with: lacuna run bart-tiny data.input=my-text/ out=runs/mine",
        callback=options,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in COMMANDS.items():
        app.command(name, cls=StrictCommand)(command)
    return app


def main(version: str) -> None:
    def command() -> None:
        if sys.argv[1:] == ["--submitted"]:
            from pipeline.launch import ray_jobs

            sys.argv[1:] = ray_jobs.unpack()
        try:
            make_app(version)(prog_name="lacuna")
        finally:
            preload.stop()

    process.run_command(command, as_json="--json" in sys.argv)
