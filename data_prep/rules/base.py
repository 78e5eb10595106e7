"""What a quality rule is."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]


class Verdict(NamedTuple):
    text: str
    """The document as it goes on, or as it was when it was dropped."""
    reason: str | None = None
    """Why it is dropped."""


class Rule(BaseModel):
    """Drops or edits one document at a time. Its fields are its settings in a recipe."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
    for_english: ClassVar[bool] = False
    """Whether it is made for English, so that documents in another language pass it."""

    name: str

    @property
    def label(self) -> str:
        """What the reasons in the counts start with."""
        return self.name

    @property
    def needed_file(self) -> str | None:
        """A file of the user's. It is sent to the workers, which hand its text to `load`."""
        return None

    def load(self, content: str) -> None:
        """Take in the text of `needed_file`."""

    @abstractmethod
    def judge(self, text: str, url: str | None) -> Verdict: ...


def repeats(parts: Iterable[str]) -> list[str]:
    """The parts that equal an earlier one."""
    seen: set[str] = set()
    found = []
    for part in parts:
        if part in seen:
            found.append(part)
        seen.add(part)
    return found
