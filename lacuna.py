"""From raw text to a language model of your own.

>>> result = lacuna.run("bart-tiny", {"data.input": "my-text/", "out": "runs/mine"})
>>> AutoModelForSeq2SeqLM.from_pretrained(result.model)

Each function does what the command of its name does. It raises `InputError` for wrong input, and
`RuntimeError` for any other failure. Progress goes to stderr.
"""

import hashlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np

__all__ = [
    "InputError",
    "Result",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "forecast",
    "generate",
    "mix",
    "plan",
    "predict",
    "run",
    "sweep",
]
__version__ = "0.1.0"


class InputError(ValueError):
    """The recipe or the corpus is wrong. The message names the cause and the way out."""


@dataclass(frozen=True)
class Result:
    out: str
    """The run's folder."""
    model: str | None
    """The `transformers` folder; None if the run stopped at `train.stop_at`."""
    step: int
    loss: float | None
    valid_loss: float | None
    """The last that was measured."""
    scores: dict[str, Any] | None = None
    """A fine-tuned model's, on its validation examples."""
    comparison: dict[str, Any] | None = None
    """A student beside its teacher."""
    stages: dict[str, "Result"] | None = None
    """Each stage's result, if the recipe has several. The other fields are then the last one's."""
    bits_per_byte: float | None = None
    """A causal model's held-out loss, in a unit that does not depend on its tokenizer."""
    benchmarks: dict[str, Any] | None = None
    """The last scores of `train.benchmarks`."""
    before: dict[str, Any] | None = None
    """The held-out loss and the scores of `model.init`, before the first step."""
    best_step: int | None = None
    """The step whose model was exported, if `train.keep_best` chose it."""


_Path = str | os.PathLike[str]
_Recipe = _Path | Mapping[str, object]
_Keys = Mapping[str, object] | None
_Model = _Path | Result
"""A run, a `transformers` folder or a hub name."""
_Data = _Path | Iterable[Any]
"""A path; a list of texts or of dicts; a data frame; or a `datasets` object."""


def run(recipe: _Recipe, overrides: _Keys = None) -> Result:
    """Do every unfinished stage of a recipe, as `lacuna run` does.

    A recipe is a name, a file or a dict of its keys. `overrides` maps dotted keys to values.
    """
    with _recipe_file(recipe) as file:
        return _result(_command("run", [file], overrides))


def plan(
    recipe: _Recipe,
    overrides: _Keys = None,
    *,
    device: str | None = None,
    price: float | None = None,
) -> dict[str, Any]:
    """A recipe's size, memory and time, without training. `price` is that of a GPU for an hour."""
    with _recipe_file(recipe) as file:
        return _command("plan", [file], overrides, device=device, price=price)


def forecast(recipe: _Recipe, overrides: _Keys = None) -> dict[str, Any]:
    """The `valid_loss` with which `run` will end, between `low` and `high`, from small runs."""
    with _recipe_file(recipe) as file:
        return _command("forecast", [file], overrides)


def sweep(
    recipe: _Recipe,
    overrides: _Keys = None,
    *,
    over: Mapping[str, Iterable[object]] | None = None,
    seeds: int = 1,
) -> list[dict[str, Any]]:
    """Run a recipe with every combination of the values in `over`. The best comes first."""
    if any(
        isinstance(each, str) or not isinstance(each, Iterable) for each in (over or {}).values()
    ):
        raise InputError("over needs a list of values for each key")
    grid = [f"{key}={','.join(map(_as_json, values))}" for key, values in (over or {}).items()]
    with _recipe_file(recipe) as file:
        return _command("sweep", [file], overrides, over=grid, seeds=seeds)


def mix(
    recipe: _Recipe,
    overrides: _Keys = None,
    *,
    trials: int | None = None,
    size: float | None = None,
) -> dict[str, Any]:
    """The `weights` of `data.input` that are best for `data.valid`, from small runs."""
    with _recipe_file(recipe) as file:
        return _command("mix", [file], overrides, trials=trials, size=size)


def finetune(
    task: str,
    model: _Model,
    train: _Data,
    valid: _Data | None = None,
    overrides: _Keys = None,
    *,
    out: _Path | None = None,
    unlabelled: _Data | None = None,
) -> Result:
    """Fine-tune a model, score it and export it. The same call again resumes.

    Data that is not a path is stored in the run's `inputs/` folder. `unlabelled` texts need a
    `teacher` among the overrides.
    """
    files = {"data.train": train, "data.valid": valid, "data.unlabelled": unlabelled}
    keys = {"out": f"runs/{task}"} | _joined({"model.init": model, "out": out, **files}, overrides)
    keys["model.init"] = _name(keys["model.init"])
    for key, data in files.items():
        if data is not None:
            keys[key] = _stored(data, f"{keys['out']}/inputs")
    return _result(_command("finetune", [task], keys))


def evaluate(
    task: str,
    model: _Model,
    data: _Data,
    overrides: _Keys = None,
    *,
    step: int | Iterable[int] | None = None,
    shots: int | None = None,
    shots_from: _Data | None = None,
    template: str | None = None,
    preamble: str | None = None,
) -> dict[str, Any]:
    """A model's scores for a task, for `lm`, or for a benchmark. Several steps give their mean."""
    with tempfile.TemporaryDirectory() as folder:
        solved = None if shots_from is None else _stored(shots_from, folder)
        posed = {"shots": shots, "shots_from": solved, "template": template, "preamble": preamble}
        arguments = [task, _name(model), _stored(data, folder)]
        return _command("eval", arguments, overrides, step=_steps(step), **posed)


def predict(model: _Model, data: _Data, overrides: _Keys = None) -> list[dict[str, Any]]:
    """Each record in order, with its `prediction`, and its `probability` where there is one."""
    with tempfile.TemporaryDirectory() as folder:
        to = f"{folder}/predictions.jsonl"
        _command("predict", [_name(model), _stored(data, folder)], overrides, to=to)
        with open(to, "rb") as lines:
            return list(map(json.loads, lines))


def embed(model: _Model, data: _Data, overrides: _Keys = None) -> "np.ndarray":
    """One float32 row for each text."""
    import numpy as np

    with tempfile.TemporaryDirectory() as folder:
        to = f"{folder}/vectors.npy"
        _command("embed", [_name(model), _stored(data, folder)], overrides, to=to)
        return np.load(to)


def generate(
    model: _Model,
    text: str,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    plain: bool = False,
) -> str:
    """Answer or continue a text, fill its `<mask>`, rewrite it, or do the model's task on it."""
    if not isinstance(text, str):
        raise InputError(f"generate takes one text, and got a {type(text).__name__}")
    options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    return _command("generate", [_name(model), text], None, plain=plain, **options)


def export(
    model: _Model,
    to: _Path,
    *,
    format: Literal["transformers", "onnx", "gguf"] = "transformers",
    int8: bool = False,
    step: int | Iterable[int] | None = None,
    valid: _Data | None = None,
    overrides: _Keys = None,
) -> dict[str, Any]:
    """Write a model into a new folder. For ONNX, the result has its size, latency and scores."""
    with tempfile.TemporaryDirectory() as folder:
        keys = _joined({"data.valid": None if valid is None else _stored(valid, folder)}, overrides)
        options = {"to": os.fspath(to), "format": format, "int8": int8, "step": _steps(step)}
        return _command("export", [_name(model)], keys, **options)


def _joined(arguments: Mapping[str, object], overrides: _Keys) -> dict[str, Any]:
    """The keys that a function's arguments stand for, with its overrides."""
    given = {key: value for key, value in arguments.items() if value is not None}
    if twice := given.keys() & (overrides or {}).keys():
        raise InputError(f"{min(twice)} is given both as an argument and among the overrides")
    return {**given, **(overrides or {})}


def _steps(step: int | Iterable[int] | None) -> object:
    return list(step) if isinstance(step, Iterable) and not isinstance(step, str) else step


def _name(model: _Model) -> str:
    return model.out if isinstance(model, Result) else os.fspath(model)


def _result(answer: dict[str, Any]) -> Result:
    stages = {name: Result(**each) for name, each in answer.pop("stages", {}).items()}
    return Result(**answer, stages=stages or None)


@contextmanager
def _recipe_file(recipe: _Recipe) -> Iterator[str]:
    if not isinstance(recipe, Mapping):
        yield os.fspath(recipe)
        return
    import yaml

    keys = json.loads(_as_json({"out": "runs/recipe", **recipe}))
    if os.path.exists(str(keys.get("extends"))):  # else it would be sought beside the file below
        keys["extends"] = os.path.abspath(keys["extends"])
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(keys, file, sort_keys=False)
        yield file.name


def _stored(data: _Data, folder: str) -> str:
    """The path of the data. What is in memory becomes a file that is named after its content."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    import fsspec

    extension, content = _serialised(data)
    url = f"{folder}/{hashlib.sha256(content).hexdigest()[:16]}.{extension}"
    with fsspec.open(url, "wb", expand=False) as file:
        file.write(content)
    return url


def _serialised(data: Any) -> tuple[str, bytes]:
    """A table becomes Parquet, which keeps the names of a `datasets` object's labels."""
    if isinstance(data, Mapping):
        raise InputError("data cannot be a dict. Pass one split, or a list with a dict a record.")
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"data cannot be {type(data).__name__}. Pass a path, a list or a table.")
    write = getattr(data, "to_parquet", None) or getattr(data, "write_parquet", None)
    if write:
        content = io.BytesIO()
        try:
            write(content, **({"index": False} if hasattr(data, "reset_index") else {}))
            return "parquet", content.getvalue()
        except Exception as error:  # each library has its own for a column of several types
            data = _records(data, error)
    elif hasattr(data, "column_names") and hasattr(data, "to_pylist"):  # Arrow iterates by column
        data = data.to_pylist()
    records = (each if isinstance(each, Mapping) else {"text": each} for each in data)
    lines = "".join(_as_json(dict(record)) + "\n" for record in records)
    return "jsonl", lines.encode(errors="backslashreplace")


def _records(table: Any, error: Exception) -> list[dict[str, Any]]:
    """The rows of a data frame that Parquet cannot hold, since JSON has a type for each cell."""
    if hasattr(table, "to_dicts"):
        return table.to_dicts()
    if hasattr(table, "notna") and table.columns.is_unique:
        return (
            table.astype(object).where(table.notna(), None).rename(columns=str).to_dict("records")
        )
    raise InputError(f"this table cannot be stored: {error}") from None


def _command(name: str, arguments: list[str], keys: _Keys, **options: object) -> Any:
    """Run a command in a process of its own, which keeps Ray, Beam and our packages out of this."""
    flags = [
        f"--{option.replace('_', '-')}" + ("" if value is True else f"={value}")
        for option, given in options.items()
        for value in (given if isinstance(given, list) else [given])
        if value is not None and value is not False
    ]
    settings = [f"{key}={_as_json(value)}" for key, value in (keys or {}).items()]
    # A command line holds no long text and no NUL, and shows its passwords to every user.
    words = json.dumps([name, "--json", *flags, "--", *map(str, arguments), *settings]).encode()
    command = [sys.executable, "-P", __file__, "--from-stdin"]
    environment = os.environ | {"LACUNA_PARENT": str(os.getpid())}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as child:
        try:
            output = child.communicate(words)[0]
        except BaseException:
            child.send_signal(signal.SIGINT)
            child.wait()
            raise
    answer = json.loads(output or b"{}")
    if child.returncode:
        message = answer.get("error", f"lacuna ended with status {child.returncode}")
        raise InputError(message) if child.returncode == 2 else RuntimeError(message)
    return answer


def _as_json(value: object) -> str:
    def plain(value: object) -> object:  # NumPy's numbers and arrays, and paths
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(value, ensure_ascii=False, default=plain)


def _main() -> None:
    """Start the command line, such that no process of ours imports the user's `training/`."""
    home = os.path.dirname(os.path.abspath(__file__))
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join([home, *map(os.path.abspath, inherited)])
    os.environ["PYTHONSAFEPATH"] = "1"
    sys.path.insert(0, home)
    if sys.argv[1:] == ["--from-stdin"]:  # as the Python API calls it
        sys.argv[1:] = json.load(sys.stdin)
    from pipeline.launch import preload

    preload.start_for(sys.argv[1:])
    from pipeline.cli.app import main

    main(__version__)


if __name__ == "__main__":
    _main()
