"""The arguments and options that the commands share, and how a command gives its result."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from data_prep.io.secrets import hidden_in
from pipeline import process

TASKS = "classify, tag, qa, choice, summarize, translate or chat"
RecipeName = Annotated[
    str, Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe's name.")
]
Words = list[str] | None
Overrides = Annotated[Words, Argument(metavar="[KEY=VALUE]...", help="As in train.steps=200.")]
Json = Annotated[bool, Option("--json", help="Put the result on stdout, as JSON.")]


def answer(value: Any, as_json: bool, text: str) -> None:
    """Print a command's result, as JSON or as this text."""
    process.answer(json.dumps(value) if as_json else text)


def answer_json(value: Any, as_json: bool) -> None:
    """Print a command's result only if it was asked for as JSON.

    Only the Python API gets URLs whole, since it hands a result's paths to the next command.
    """
    if as_json:
        process.answer(json.dumps(value if process.is_called() else hidden_in(value)))
