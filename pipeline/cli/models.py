"""The commands that use a trained model, or write it for other programs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from data_prep.errors import InputError
from pipeline import display
from pipeline.cli.options import TASKS, Json, Words, answer, answer_json
from training.eval.benchmarks import BENCHMARKS, ZERO_SHOT
from training.parallel.split import Parallelism

if TYPE_CHECKING:
    from data_prep.settings import DataSettings
    from data_prep.tasks.settings import TaskSettings
    from training.inference.load import Pretraining, Spread

Model = Annotated[str, Argument(metavar="MODEL", help="A run's folder, a model's, or a hub name.")]
Keys = Annotated[Words, Argument(metavar="[KEY=VALUE]...", help="Keys of data, task and cluster.")]
Steps = Annotated[
    list[int] | None,
    Option("--step", metavar="N", help="That of a run's checkpoint. Several give their mean."),
]
Format = StrEnum("Format", ["transformers", "onnx", "gguf"])
_ONLY_IN_TRAINING = {*Parallelism().settings, "max_preemptions", "hang_timeout"}
_BENCHMARKS = ", ".join(f"{name} ({summary})" for name, summary in BENCHMARKS.items())


def export(
    model: Model,
    to: Annotated[str, Option(metavar="DIR", help="A new folder.")],
    overrides: Annotated[
        Words, Argument(metavar="[KEY=VALUE]...", help="For onnx: data.valid=FILE, and its keys.")
    ] = None,
    form: Annotated[
        Format, Option("--format", help="onnx is for encoders, gguf for Llama and its kin.")
    ] = Format.transformers,
    int8: bool = Option(False, "--int8", help="Store the matrices in 8 bits."),
    steps: Steps = None,
    as_json: Json = False,
) -> None:
    """Write a run's checkpoint as a transformers folder, or a model as ONNX or GGUF."""
    from pipeline.run.folder import RunFolder
    from pipeline.stages.export import export_step, ship

    if overrides and form != Format.onnx:
        raise InputError(f"{overrides[0]} works only with --format onnx")
    if form != Format.transformers:
        answer_json(ship(model, form, int8, steps, overrides or [], to), as_json)
        return
    if int8:
        raise InputError("--int8 needs --format onnx or --format gguf")
    step = export_step(RunFolder.at(model), steps, to)
    if steps and len(steps) > 1:
        display.note(f"The mean of {len(steps)} steps is in {to}. `lacuna eval` scores it.")
        answer_json({"model": to, "step": step, "steps": sorted(steps)}, as_json)
    else:
        display.note(f"The model of step {step} is in {to}.")
        answer_json({"model": to, "step": step}, as_json)


def generate(
    model: Model,
    text: Annotated[str, Argument(metavar="TEXT")],
    max_new_tokens: int | None = Option(
        None, min=1, help="The most that it adds: 40, 512 in a chat, or as its task has it."
    ),
    temperature: float | None = Option(
        None, min=0, help="0 takes the likeliest token. It is 0 unless a chat model has its own."
    ),
    seed: int = Option(0, help="For sampling with a temperature."),
    plain: bool = Option(False, "--plain", help="Continue the text, without any chat template."),
    as_json: Json = False,
) -> None:
    """Answer or continue a text, fill its <mask>, rewrite it, or do the model's task on it."""
    from training.inference.generate import generate

    output = generate(model, text, max_new_tokens, temperature, seed, _pretraining(model), plain)
    answer(output, as_json, output)


def evaluate(
    task: Annotated[str, Argument(metavar="TASK", help=f"{TASKS}; or {_BENCHMARKS}.")],
    model: Model,
    file: Annotated[str, Argument(metavar="FILE", help="The examples; for lm, text.")],
    overrides: Keys = None,
    predictions: str | None = Option(
        None, metavar="FILE", help="Write them there. A task's FILE needs no labels then."
    ),
    steps: Steps = None,
    shots: int | None = Option(None, min=0, help="Solved examples before each question."),
    shots_from: str | None = Option(None, metavar="FILE", help="Its first ones are the shots."),
    template: str | None = Option(None, help=r"A question, as 'Frage: {question}\nAntwort:'."),
    preamble: str | None = Option(None, help="The text before the first example."),
    as_json: Json = False,
) -> None:
    """Score a model on a file."""
    from data_prep.tasks.base import CHAT, WITH_LABELS
    from pipeline.resolve import defaults
    from pipeline.stages.export import at_steps
    from training.eval import tasks
    from training.eval.prompts import read_prompts
    from training.settings import BenchmarkSettings

    defaults.check_task(task, (*WITH_LABELS, *BENCHMARKS))
    posed = BenchmarkSettings(
        file=file, shots=shots, shots_from=shots_from, template=template, preamble=preamble
    )
    if task not in ZERO_SHOT and posed != BenchmarkSettings(file=file, shots=None):
        raise InputError(f"eval {task} takes no shots and no prompt. A benchmark, as arc, does.")
    if predictions and task in ("lm", CHAT):
        raise InputError(f"eval {task} makes no predictions. `lacuna generate` does.")
    for read in posed.files if predictions else ():
        tasks.check_output(str(predictions), read)
    with (
        _reading(task, file, overrides) as (data, settings, spread),
        at_steps(model, steps) as name,
    ):
        if task not in BENCHMARKS:
            scores = tasks.evaluate(name, data, settings, predictions, display, spread)
        elif task == "lm":
            from training.eval.lm import score_text  # it loads torch

            scores = score_text(name, data, display, _pretraining(model, is_noised=True), spread)
        else:
            prompts = read_prompts(task, posed, data, settings, display.note)
            from training.eval.lm import score_benchmark

            scores, found = score_benchmark(
                task, name, prompts, data.given_seq_len, display, _pretraining(model), spread
            )
            scores |= posed.remarks
            if predictions:
                tasks.write_predictions(predictions, [each.example for each in prompts], found)
    answer(scores, as_json, tasks.describe(scores, "\n"))


def predict(
    model: Model,
    file: Annotated[str, Argument(metavar="FILE", help="The texts. It needs no labels.")],
    to: Annotated[str, Option(metavar="FILE", help="A .jsonl, .csv or .parquet file.")],
    overrides: Keys = None,
    as_json: Json = False,
) -> None:
    """Label a file with a fine-tuned model, and keep its columns and its order."""
    from data_prep.io import tables
    from pipeline.resolve import defaults
    from training.eval import tasks
    from training.inference import files

    tables.writer_for(to)
    tasks.check_output(to, file, "--to", files.OUTPUT)
    named = [key.partition("=")[2] for key in overrides or () if key.startswith("task.name=")]
    task = files.task_of(model, named[-1] if named else None)
    defaults.check_task(task)
    with _reading(task, file, overrides) as (data, settings, spread):
        counts = files.predict(model, data, settings, to, display, spread)
    display.note(
        f"{counts['examples']:,} predictions are in {to}. {counts['cut']:,} texts were cut to fit, "
        f"and {counts['left_out']:,} more records got none."
    )
    answer_json({"to": to} | counts, as_json)


def embed(
    model: Model,
    file: Annotated[str, Argument(metavar="FILE", help="The texts.")],
    to: Annotated[str, Option(metavar="FILE.npy", help="It gets a row for each text.")],
    overrides: Keys = None,
    as_json: Json = False,
) -> None:
    """Write a vector for each text."""
    from data_prep.tasks.base import EMBED
    from training.eval import tasks
    from training.inference import files

    if not to.lower().endswith(".npy"):
        raise InputError(f"--to {to} must end in .npy")
    tasks.check_output(to, file, "--to", files.OUTPUT)
    with _reading(EMBED, file, overrides) as (data, _, spread):
        counts = files.embed(model, data, to, display, spread)
    display.note(
        f"{counts['examples']:,} vectors of {counts['width']} numbers are in {to}. "
        f"{counts['cut']:,} texts were cut to fit, and {counts['empty']:,} were empty."
    )
    answer_json({"to": to} | counts, as_json)


@contextmanager
def _reading(
    task: str, file: str, overrides: Words
) -> "Iterator[tuple[DataSettings, TaskSettings, Spread]]":
    """The `data` and `task` settings for a file, and the workers' `map` to go through it with."""
    from pipeline.launch import capacity, ray_workers
    from pipeline.recipe.file_keys import file_settings
    from pipeline.recipe.files import overridden
    from pipeline.recipe.schema import SECTIONS, validated

    own = [word for word in overrides or () if word.startswith("cluster.")]
    tree = overridden({"cluster": {}}, own)
    cluster = validated(tree, {"cluster": SECTIONS["cluster"]})["cluster"]
    if unused := cluster.model_fields_set & _ONLY_IN_TRAINING:
        raise InputError(f"cluster.{min(unused)} has an effect only on training. Leave it out.")
    # `submit` adds `auto`, which stands for the cluster that this process is on.
    if cluster.workers == 1 and cluster.address not in (None, "auto"):
        raise InputError("cluster.address needs cluster.workers=N. One worker is this process.")
    data, settings = file_settings(task, file, [w for w in overrides or () if w not in own])
    if cluster.workers == 1:  # it is this process, which the keys then apply to
        import torch

        if cluster.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif cluster.device == "gpu":
            capacity.placement(cluster)  # it raises if there is none
        if cluster.cores:
            torch.set_num_threads(cluster.cores)
    with ray_workers.spreading(cluster) as spread:
        yield data, settings, spread


def _pretraining(model: str, is_noised: bool = False) -> "Pretraining | None":
    """The objective and length with which a model was trained, if `model` names its run."""
    from pipeline.recipe import phases
    from pipeline.run.folder import RunFolder
    from training.inference.load import Pretraining

    run = RunFolder.at(model)
    if not (run.is_run and run.has_model):
        return None
    recipe, left_out = run.recipe().without_users_code()
    if is_noised and "objective.noiser" in left_out:
        display.note("Scoring under the built-in noise, since a run's objective.noiser is code.")
    seq_len = max(phase.data.seq_len for phase in phases.reached(recipe))
    return Pretraining(recipe.objective, seq_len, recipe.data.mask_documents)


def trust(file: str = Argument(help="The Python file in a model's folder.")) -> None:
    """Let the class that a model brings run on this machine. Read the file first."""
    from training.model.foreign import code

    code.trust(code.read(file, ""))
    display.note(f"A model may now run {file}, as long as that file is unchanged.")
