"""The commands that show, estimate, measure and check, and train no model."""

import json
from pydoc_data.topics import topics
from typing import Annotated

from typer import Argument, Option

from data_prep.errors import InputError, RunError
from data_prep.io import storage
from data_prep.io.secrets import hidden
from pipeline import display
from pipeline.cli.options import TASKS, Json, Overrides, RecipeName, Words, answer, answer_json


def recipes(as_json: Json = False) -> None:
    """List the shipped recipes."""
    from pipeline.recipe.files import shipped

    found = shipped()
    answer(found, as_json, "\n".join(f"{name:16}{summary}" for name, summary in found.items()))


def inspect(
    subject: Annotated[str, Argument(metavar="RUN|TASK", help=f"A run's folder; or {TASKS}.")],
    file: str | None = Argument(None, metavar="[FILE]", help="The examples of that TASK."),
    overrides: Overrides = None,
    count: int = Option(3, "-n", min=0, help="How many examples."),
    as_json: Json = False,
) -> None:
    """Show a run's noised examples and its corpus's counts, or how a task's FILE is read."""
    if file is None:
        _inspect_run(subject, count, as_json)
    else:
        _inspect_file(subject, file, overrides or [], count, as_json)


def _inspect_run(name: str, count: int, as_json: bool) -> None:
    from data_prep.tasks import base as tasks
    from pipeline.report import examples
    from pipeline.run.folder import RunFolder

    run = RunFolder.at(name)
    if name in tasks.TASKS and not storage.exists(run.recipe_file):
        raise InputError(f"name the file to look at, as in `lacuna inspect {name} train.csv`")
    found = examples.examples(run, count)
    if any("input" not in example for example in found):
        display.note(examples.NOT_NOISED)
    answer_json(found, as_json)
    if not as_json:
        examples.show(run, found)


def _inspect_file(task: str, file: str, overrides: list[str], count: int, as_json: bool) -> None:
    from data_prep.task_files import dataset
    from data_prep.tasks.base import CHAT
    from pipeline.recipe.file_keys import file_settings
    from pipeline.resolve.defaults import check_task

    check_task(task)
    models = [word for word in overrides if task == CHAT and word.startswith("model.init=")]
    data, settings = file_settings(task, file, [word for word in overrides if word not in models])
    read = dataset.read_dataset(file, "FILE", data, settings, display.note, labelled=False)
    result, text = dataset.inspect(read, count)
    if task == CHAT:
        from pipeline.report.conversations import as_tokens

        model = models[-1].partition("=")[2] if models else None
        result, text = as_tokens(result, text, read.examples, model, data)
    # A URL in a row is the user's text, so it is not hidden.
    answer(result, as_json, "\n".join([hidden(text), *map(repr, result["rows"])]))
    if as_json:
        display.note(text)


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Several are compared.")],
    to: str | None = Option(None, metavar="FILE", help="RUN/report.html by default."),
    as_json: Json = False,
) -> None:
    """Write a page with a run's curves, restarts and data."""
    from pipeline.report import page

    written = page.write(runs, to)
    display.note(f"The report is {written}.")
    answer_json({"report": written}, as_json)


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    device: str | None = Option(None, help="As h100 or a100-40; this machine's by default."),
    network: float = Option(100, min=0.001, help="Gbit/s between nodes, for each worker."),
    gpus_per_node: int | None = Option(None, min=1, max=1024, help="GPUs in a node; 8 by default."),
    link: float | None = Option(None, min=0.001, help="Gbit/s in a node; the GPU's by default."),
    memory: float | None = Option(None, min=1, help="GiB of a GPU not listed."),
    tflops: float | None = Option(None, min=1, help="Its peak in bf16."),
    price: float | None = Option(None, min=0, help="Of one GPU for an hour."),
    as_json: Json = False,
) -> None:
    """Give a recipe's memory, arithmetic and time, without training."""
    from pipeline.diagnostics.plan import Hardware, describe, plan
    from pipeline.resolve import defaults

    hardware = Hardware(device, network, gpus_per_node, link, memory, tflops, price)
    figures = plan(defaults.load(recipe, overrides or ()), hardware)
    answer(figures, as_json, describe(figures))


def scale(
    recipe: RecipeName,
    overrides: Overrides = None,
    workers: str = Option("1,2", metavar="1,2,4", help="The counts to try."),
    steps: int = Option(10, min=2, max=100_000, help="Timed steps of each trial."),
    as_json: Json = False,
) -> None:
    """Measure strong and weak scaling."""
    from pipeline.diagnostics.scale import describe, measure_scaling, parse_worker_counts
    from pipeline.resolve import defaults

    counts = parse_worker_counts(workers)
    results = measure_scaling(defaults.load(recipe, overrides or ()), counts, steps)
    answer(results, as_json, describe(results))


def doctor(
    overrides: Annotated[Words, Argument(metavar="[out=URL] [cluster.KEY=VALUE]...")] = None,
    as_json: Json = False,
) -> None:
    """Check this machine, a storage and a cluster."""
    from pipeline.diagnostics.doctor import run_checks

    checks = run_checks(overrides or [])
    answer(
        checks, as_json, display.columns([[c["status"], c["check"], c["detail"]] for c in checks])
    )
    if failed := [check["check"] for check in checks if check["status"] == "failed"]:
        raise RunError(f"these checks failed: {', '.join(failed)}")


def write_sample(file: Annotated[str, Argument(metavar="FILE.jsonl")]) -> None:
    """Write a small corpus to try: Python's language reference."""
    # Topics overlap, and a repeated paragraph would be both trained on and held out.
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split())
        for name in sorted(topics)
        for paragraph in topics[name].split("\n\n")
    )
    prose = [text for text in paragraphs if len(text) > 40]
    content = "".join(
        json.dumps({"text": "\n".join(prose[start : start + 4])}) + "\n"
        for start in range(0, len(prose), 4)
    ).encode()
    if storage.exists(file) and (storage.kind(file) != "file" or storage.read(file) != content):
        raise InputError(f"{file} is there already. Choose another name.")
    storage.write(file, content)
