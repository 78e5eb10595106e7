"""From raw text to a language model of your own.

>>> result = lacuna.run("bart-tiny", {"data.input": "my-text/", "out": "runs/mine"})
>>> AutoModelForSeq2SeqLM.from_pretrained(result.model)
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

__all__ = ["InputError", "Result", "run"]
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


def run(recipe: str | os.PathLike[str], overrides: Mapping[str, object] | None = None) -> Result:
    """Do every unfinished stage of a recipe, as `lacuna run` does.

    `overrides` maps dotted recipe keys to values. Raises `InputError` for wrong input, and
    `RuntimeError` for any other failure. Progress goes to stderr.
    """
    settings = [
        f"{key}={json.dumps(value, ensure_ascii=False, default=_plain)}"
        for key, value in (overrides or {}).items()
    ]
    # A process of its own keeps Ray, Beam and our packages' names out of the caller's.
    command = [sys.executable, "-P", __file__, "run", "--json", "--", os.fspath(recipe), *settings]
    environment = os.environ | {"LACUNA_PARENT": str(os.getpid())}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
        try:
            output = child.communicate()[0]
        except BaseException:
            child.send_signal(signal.SIGINT)
            child.wait()
            raise
    answer = json.loads(output or b"{}")
    if child.returncode:
        message = answer.get("error", f"lacuna ended with status {child.returncode}")
        raise InputError(message) if child.returncode == 2 else RuntimeError(message)
    stages = {name: Result(**each) for name, each in answer.pop("stages", {}).items()}
    return Result(**answer, stages=stages or None)


def _plain(value: object) -> object:
    return value.item() if hasattr(value, "item") else str(value)  # NumPy's numbers, and paths


def _main() -> None:
    """Start the command line, such that no process of ours imports the user's `training/`."""
    home = os.path.dirname(os.path.abspath(__file__))
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join([home, *map(os.path.abspath, inherited)])
    os.environ["PYTHONSAFEPATH"] = "1"
    sys.path.insert(0, home)
    from pipeline.cli.app import main

    main(__version__)


if __name__ == "__main__":
    _main()
