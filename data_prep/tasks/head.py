"""What a model knows of its task."""

from dataclasses import dataclass
from typing import Literal

Style = Literal["segments", "doubled", "ending", "delimited"]
"""One of the templates in `layout.py`."""


@dataclass(frozen=True, kw_only=True)
class Head:
    task: str
    labels: tuple[str, ...] = ()
    kind: str = "single"
    """Whether one of the labels holds, `multi`ple ones, or each is a number for `regression`."""
    unanswerable: bool = False
    """Whether it has learnt that a question may have no answer."""
    pooler: str | None = None
    """The activation of a hidden layer before the output, if there is one."""
    bias: bool = True

    @property
    def outputs(self) -> int:
        """None are needed where the model writes text."""
        return {"qa": 2, "choice": 1}.get(self.task, len(self.labels))
