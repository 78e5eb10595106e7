"""The commands. Each imports what it needs itself, so that help and mistakes answer at once."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.process import answer, run_command

if TYPE_CHECKING:
    from pipeline.recipe.schema import Recipe

app = typer.Typer(
    help="From raw text to a language model of your own.\n\n"
    "Start with: lacuna run bart-tiny data.input=my-text/ out=runs/mine",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_TASKS = "classify, tag, qa, choice, summarize or translate"
RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe's name.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in train.steps=200.")
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run's folder, a model's, or a hub name.")
]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="What `lacuna submit` printed.")]
Address = Annotated[
    str | None, typer.Option(metavar="URL", help="Ray's Jobs endpoint, as http://head:8265.")
]
Json = Annotated[bool, typer.Option("--json", help="Put the result on stdout, as JSON.")]


def _version(wanted: bool) -> None:
    if wanted:
        import lacuna

        answer(lacuna.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _recipe(name: str, overrides: list[str] | None) -> "Recipe":
    from pipeline.resolve.defaults import load

    return load(name, overrides or ())


def _result(value: Any, as_json: bool) -> None:
    if as_json:
        answer(json.dumps(value))


@app.command()
def run(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Do every unfinished stage, from text to model.

    The stages are the tokenizer, shards, training and export. The same line again resumes.
    """
    from pipeline import display
    from pipeline.stages import chain as chains

    if chain := chains.read(recipe, overrides or ()):
        _result(chains.run(chain, display.Display()), as_json)
    else:
        _run(_recipe(recipe, overrides), as_json)


def _run(recipe: "Recipe", as_json: bool) -> None:
    from pipeline import display
    from pipeline.stages import run as stages

    _result(stages.run(recipe, display.Display()), as_json)


@app.command()
def distill(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """As run, for a student of teacher=MODEL."""
    from pipeline.resolve import defaults

    _run(defaults.derive(defaults.student_tree(recipe, overrides or ())), as_json)


@app.command()
def finetune(
    task: Annotated[str, typer.Argument(metavar="TASK", help=f"{_TASKS}.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Fine-tune model.init=MODEL on data.train=FILE, score it on data.valid=FILE, and export."""
    from pipeline.resolve import defaults

    _run(defaults.derive(defaults.task_tree(task, overrides or ())), as_json)


@app.command()
def prepare(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Make the tokenizer and the shards. Options after -- go to Beam."""
    words = overrides or []
    cut = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
    loaded = _recipe(recipe, words[:cut])
    from pipeline import display
    from pipeline.stages import run as stages

    _result(stages.prepare(loaded, words[cut:], display.Display()), as_json)


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Train on prepared shards, and export."""
    loaded = _recipe(recipe, overrides)
    from pipeline import display
    from pipeline.stages import run as stages

    _result(stages.train(loaded, display.Display()), as_json)


@app.command()
def export(
    run: Run,
    to: Annotated[str, typer.Option(metavar="DIR", help="A new folder.")],
    step: Annotated[int | None, typer.Option(help="The newest by default.")] = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint as a transformers folder."""
    from pipeline import display
    from pipeline.run import folder as run_folder
    from pipeline.stages import export as exporting

    note = display.Display().note
    step = exporting.export_step(run_folder.RunFolder.at(run), step, to, note)
    note(f"The model of step {step} is in {to}.")
    _result({"model": to, "step": step}, as_json)


@app.command()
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
    _result(examples, as_json)
    if not as_json:
        inspecting.show(folder, examples, Console(highlight=False))


@app.command()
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
    from training.inference import generate as generating

    output = generating.generate(model, text, max_new_tokens, temperature, seed)
    answer(json.dumps(output) if as_json else output)


@app.command("eval")
def evaluate(
    task: Annotated[
        str, typer.Argument(metavar="TASK", help=f"{_TASKS}; or lm, the pretraining loss.")
    ],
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
    from data_prep.tasks.settings import NAMES
    from pipeline import display
    from pipeline.recipe.schema import scoring_settings
    from pipeline.resolve import defaults
    from training.eval import tasks

    defaults.check_task(task, (*NAMES, "lm"))
    data, settings = scoring_settings(task, file, overrides or ())
    if task != "lm":
        scores = tasks.evaluate(model, data, settings, predictions, display.Display())
    elif predictions:
        raise InputError("eval lm makes no predictions. `lacuna generate` does.")
    else:
        from training.eval import lm

        scores = lm.score(model, data, display.Display())
    answer(json.dumps(scores) if as_json else tasks.describe(scores, "\n"))


@app.command()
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
    loaded = _recipe(recipe, overrides)
    from pipeline.diagnostics import plan as planning

    figures = planning.plan(loaded, device, network)
    answer(json.dumps(figures) if as_json else planning.describe(figures))


@app.command()
def scale(
    recipe: RecipeName,
    overrides: Overrides = None,
    workers: Annotated[str, typer.Option(metavar="1,2,4", help="The counts to try.")] = "1,2",
    steps: Annotated[int, typer.Option(min=2, help="Timed steps of each trial.")] = 10,
    as_json: Json = False,
) -> None:
    """Measure strong and weak scaling."""
    loaded = _recipe(recipe, overrides)
    from pipeline import display
    from pipeline.diagnostics import scale as scaling

    results = scaling.scale(loaded, scaling.counts(workers), steps, display.Display())
    answer(json.dumps(results) if as_json else scaling.describe(results))


@app.command()
def doctor(
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[out=URL] [cluster.KEY=VALUE]...")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check this machine, a storage and a cluster."""
    from pipeline.diagnostics import doctor as doctoring

    checks = doctoring.examine(overrides or [])
    answer(json.dumps(checks) if as_json else doctoring.describe(checks))
    doctoring.conclude(checks)


@app.command()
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
    _result({"report": written}, as_json)


@app.command()
def submit(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="As run RECIPE.")],
    address: Address = None,
    module: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="A module or package to send along.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a command as a job on a Ray cluster, and print its id."""
    from pipeline import display
    from pipeline.launch import ray_jobs

    job = ray_jobs.submit(command, address, module or [], display.Display())
    answer(json.dumps({"job": job}) if as_json else job)


@app.command()
def status(job: JobId, address: Address = None, as_json: Json = False) -> None:
    """Say how a submitted job is doing."""
    from pipeline.launch import ray_jobs

    found = ray_jobs.status(job, address)
    answer(json.dumps(found) if as_json else f"{found['status']}\n{found['last_line']}".strip())


@app.command()
def logs(
    job: JobId,
    address: Address = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
) -> None:
    """Print what a submitted job has said."""
    from pipeline.launch import ray_jobs

    for line in ray_jobs.logs(job, address, follow):
        answer(line)


@app.command()
def stop(job: JobId, address: Address = None, as_json: Json = False) -> None:
    """Have a submitted job save a checkpoint and end."""
    from pipeline.launch import ray_jobs

    ray_jobs.stop(job, address)
    status(job, address, as_json)


@app.command()
def recipes(as_json: Json = False) -> None:
    """List the shipped recipes."""
    from pipeline.recipe.files import shipped

    found = shipped()
    lines = (f"{name:16}{description}" for name, description in found.items())
    answer(json.dumps(found) if as_json else "\n".join(lines))


@app.command()
def sample(file: Annotated[str, typer.Argument(metavar="FILE.jsonl")]) -> None:
    """Write a small corpus to try: Python's language reference."""
    from pipeline.cli.sample import write_sample

    write_sample(file)


def main() -> None:
    def command() -> None:
        if sys.argv[1:] == ["--submitted"]:
            from pipeline.launch import job_bundle

            sys.argv[1:] = job_bundle.unpack()
        app(prog_name="lacuna")

    run_command(command, as_json="--json" in sys.argv)
