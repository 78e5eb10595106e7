"""The commands that give a newcomer something to start with."""

import json
from typing import Annotated

import typer

from pipeline import process
from pipeline.cli.options import Json


def recipes(as_json: Json = False) -> None:
    """List the shipped recipes."""
    from pipeline.recipe.files import shipped

    found = shipped()
    lines = (f"{name:16}{description}" for name, description in found.items())
    process.answer(json.dumps(found) if as_json else "\n".join(lines))


def sample(file: Annotated[str, typer.Argument(metavar="FILE.jsonl")]) -> None:
    """Write a small corpus to try: Python's language reference."""
    from pipeline.cli.sample import write_sample

    write_sample(file)
