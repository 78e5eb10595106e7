"""What `lacuna eval` takes beside the fine-tuning tasks. Reading the table loads no torch."""

from importlib import import_module
from typing import Any, NamedTuple


class Benchmark(NamedTuple):
    module: str
    """It has a function `score(model, data, reporter, pretraining)`, as `lm.py` has."""
    summary: str
    """For the command's help."""

    def score(self, *arguments: Any) -> dict[str, Any]:
        return import_module(self.module).score(*arguments)


BENCHMARKS = {
    "lm": Benchmark("training.eval.lm", "the pretraining loss"),
}
