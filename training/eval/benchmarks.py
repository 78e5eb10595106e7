"""What `lacuna eval` takes beside the fine-tuning tasks. Reading the table loads no torch."""

from importlib import import_module
from typing import Any, NamedTuple

from training.eval.zero_shot import ZERO_SHOT


class Benchmark(NamedTuple):
    module: str
    """It has a function `score`, with the arguments that the one in `lm.py` has."""
    summary: str
    """For the command's help."""

    def score(self, *arguments: Any) -> dict[str, Any]:
        return import_module(self.module).score(*arguments)


BENCHMARKS = {
    "lm": Benchmark("training.eval.lm", "the pretraining loss"),
    **{
        name: Benchmark("training.eval.answering", each.summary) for name, each in ZERO_SHOT.items()
    },
}
