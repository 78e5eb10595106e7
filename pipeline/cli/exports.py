"""The command that writes a model for other programs."""

from enum import StrEnum
from typing import Annotated

import typer

from pipeline.cli.options import Json, Model, answer_json


class Format(StrEnum):
    transformers = "transformers"
    onnx = "onnx"
    gguf = "gguf"


def export(
    model: Model,
    to: Annotated[str, typer.Option(metavar="DIR", help="A new folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="For onnx: data.valid=FILE, and its keys."),
    ] = None,
    form: Annotated[
        Format, typer.Option("--format", help="onnx is for encoders, gguf for Llama and Qwen3.")
    ] = Format.transformers,
    int8: Annotated[bool, typer.Option("--int8", help="Store the matrices in 8 bits.")] = False,
    step: Annotated[int | None, typer.Option(help="That of a run's checkpoint.")] = None,
    as_json: Json = False,
) -> None:
    """Write a run's checkpoint as a transformers folder, or a model as ONNX or GGUF."""
    from data_prep.errors import InputError
    from pipeline.display import Display
    from pipeline.run.folder import RunFolder
    from pipeline.stages import ship
    from pipeline.stages.export import export_step

    display = Display()
    if overrides and form != Format.onnx:
        raise InputError(f"{overrides[0]} works only with --format onnx")
    if form != Format.transformers:
        answer_json(ship.export(model, form, int8, step, overrides or [], to, display), as_json)
        return
    if int8:
        raise InputError("--int8 needs --format onnx or --format gguf")
    step = export_step(RunFolder.at(model), step, to, display.note)
    display.note(f"The model of step {step} is in {to}.")
    answer_json({"model": to, "step": step}, as_json)
