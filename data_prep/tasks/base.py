"""The tasks by name, the examples that they learn from, and the head that a model gets for one."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Style = Literal["segments", "doubled", "ending", "closed", "delimited"]
"""One of the templates in `layout.py`."""
EMBED = "embed"
"""The task of giving a vector for a text. Only a teacher can teach it, and it has no weights."""
CHAT = "chat"
"""The task of answering in a conversation. Its model gets no head, and stays a language model."""


@dataclass
class Example:
    place: str
    """Its file and line."""
    text: str = ""
    """The text, the passage or the source; for `tag`, the `words` with spaces between them."""
    second: str | None = None
    """The pair's other text, or the question."""
    words: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    label: Any = None
    """A name or several, the tags, each answer's [text, start], an option's index, or a target
    text or several; for `chat`, the messages. None if it has no gold label."""
    id: Any = None
    keys: list[str] = field(default_factory=list)
    """What the file calls each of the `options`, if it names them."""

    @property
    def references(self) -> list[str]:
        """The target texts, of which there may be only one."""
        return self.label if isinstance(self.label, list) else [self.label]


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
    logistic: bool | None = False
    """Whether its one output is the logit of a probability: that of the second of two labels, or
    the number itself. None for one output of a published model whose config does not say."""

    @property
    def is_numbered(self) -> bool:
        """Whether its labels are only numbers, which do not say what they mean."""
        return bool(self.labels) and all(re.fullmatch(r"(LABEL_)?-?\d+", n) for n in self.labels)

    @property
    def outputs(self) -> int:
        """The width of the output layer; 0 where the model writes text."""
        return 1 if self.logistic else {"qa": 2, "choice": 1}.get(self.task, len(self.labels))

    def starts_from(self, old: "Head | None") -> bool:
        """Whether an old head's weights are a start for this one."""
        if not old or (old.task, old.outputs) != (self.task, self.outputs):
            return False
        is_unnamed = self.task == "classify" and self.is_numbered
        is_same = self.kind == old.kind and (self.labels == old.labels or is_unnamed)
        return is_same or self.outputs == 1


class Task(NamedTuple):
    seq_len: int
    """The default, where the model has as many positions."""
    batch_size: int
    scores: tuple[str, ...]
    """The names of its scores, with the main one first."""
    scoring_len: int = 512
    """The sequence length for a published model, which does not say how it was trained."""
    has_classes: bool = False
    """Whether its labels come from one list of names."""
    needs_names: bool = False
    """Whether its scores depend on what the labels are called, so that numbers will not do."""
    points_at_text: bool = False
    """Whether a row's target is the first and last position of a span in it."""
    writes: bool = False
    """Whether the model answers with a text of its own."""
    translates: bool = False
    """Whether the source is in another language, which may get a tag or an encoder of its own."""

    def score_names(self, head: Head) -> tuple[str, ...]:
        """The `scores` that a model with this head gets."""
        if self.needs_names:
            return ("accuracy",) if head.is_numbered else self.scores
        by_kind = {"multi": ("f1", "accuracy"), "regression": ("spearman", "pearson", "mse")}
        return by_kind.get(head.kind, self.scores)


_OF_ENTITIES = ("f1", "precision", "recall", "accuracy")
_ROUGE = ("rougeL", "rouge1", "rouge2", "rougeLsum")
TASKS = {
    "classify": Task(128, 32, ("accuracy", "f1"), has_classes=True),
    "tag": Task(128, 32, _OF_ENTITIES, has_classes=True, needs_names=True),
    "qa": Task(384, 16, ("f1", "exact_match"), scoring_len=384, points_at_text=True),
    "choice": Task(384, 8, ("accuracy",)),
    "summarize": Task(512, 8, _ROUGE, scoring_len=1024, writes=True),
    "translate": Task(128, 32, ("bleu",), writes=True, translates=True),
    CHAT: Task(1024, 32, ()),
    EMBED: Task(128, 32, ()),
}
WITH_LABELS = tuple(name for name in TASKS if name != EMBED)
"""The tasks that a user can fine-tune for and score."""
