"""The head of a fine-tuned model: its task, its labels and its output layer."""

import re
from dataclasses import dataclass
from typing import Literal

Style = Literal["segments", "doubled", "ending", "closed", "delimited"]
"""One of the templates in `layout.py`."""
EMBED = "embed"
"""The task of giving a vector for a text. Only a teacher can teach it, and it has no weights."""


@dataclass(frozen=True, kw_only=True)
class Head:
    task: str
    labels: tuple[str, ...] = ()
    kind: str = "single"
    """`single` for one label at a time, `multi` for several, `regression` for a number each.
    For `EMBED`, the pooling."""
    unanswerable: bool = False
    """Whether it has learnt that a question may have no answer."""
    pooler: str | None = None
    """The activation of a hidden layer before the output, if there is one."""
    bias: bool = True

    @property
    def is_numbered(self) -> bool:
        """Whether its labels are only numbers, which do not say what they mean."""
        return bool(self.labels) and all(re.fullmatch(r"(LABEL_)?-?\d+", n) for n in self.labels)

    @property
    def outputs(self) -> int:
        """The width of the output layer; 0 where the model writes text."""
        return {"qa": 2, "choice": 1}.get(self.task, len(self.labels))
