"""What a document filter is."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, field_validator

from data_prep.errors import InputError, as_input_error
from data_prep.io import storage


class Verdict(NamedTuple):
    text: str
    """The document as it goes on, or as it was when it was dropped."""
    reason: str | None = None
    """Why it is dropped."""


class Score(NamedTuple):
    """What a model has made of a document."""

    name: str
    score: float
    threshold: float
    passes: bool


class Filter(BaseModel):
    """Judges one document at a time.

    In `FILTERS`, each field becomes a recipe key under `data` and a part of the cache keys.
    Its default must drop nothing: stored recipes are filled in with it.
    """

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    def reason(self, text: str) -> str | None:
        """The name under which the document is dropped and counted, or None to keep it."""
        raise NotImplementedError


class Rule(Filter):
    """A filter that `data.filters` names. Its fields are its settings there."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    for_english: ClassVar[bool] = False
    """Whether it is made for English, so that documents in another language pass it."""

    name: str

    @property
    def prefix(self) -> str:
        """What the reasons in the counts start with."""
        return self.name.rpartition(":")[2]

    @property
    def needed_file(self) -> str | None:
        """A file of the user's. It is sent to the workers, which hand its text to `load`."""
        return None

    @property
    def files(self) -> list[str]:
        """Those whose content decides its verdicts."""
        return [self.needed_file] if self.needed_file else []

    def load(self, content: str) -> None:
        """Take in the text of `needed_file`."""

    def judge(self, text: str, url: str | None) -> Verdict:
        """A rule that edits the text, or that needs the URL, has this in place of `reason`."""
        return Verdict(text, self.reason(text))


class UsersRule(Rule):
    """A `function(text, url)` that returns True to keep, False to drop, or the text to go on."""

    _function: Callable[[str, str | None], Any]

    @field_validator("name")
    @classmethod
    def _from_any_folder(cls, name: str) -> str:
        file, _, function = name.rpartition(":")
        if not function.isidentifier():
            raise ValueError("should be like my_rules.py:my_function")
        return f"{storage.absolute(file)}:{function}"

    @property
    def needed_file(self) -> str:
        return self.name.rpartition(":")[0]

    def load(self, content: str) -> None:
        module = sys.modules["lacuna_rule"] = ModuleType("lacuna_rule")
        with as_input_error(f"data.filters: cannot load {self.name}", Exception):
            exec(compile(content, self.needed_file, "exec"), module.__dict__)
            self._function = getattr(module, self.prefix)

    def judge(self, text: str, url: str | None) -> Verdict:
        try:
            answer = self._function(text, url)
        except Exception as error:
            raise InputError(f"data.filters: {self.name} raised {error!r}") from error
        if isinstance(answer, str):
            return Verdict(answer)
        if not isinstance(answer, bool | np.bool_):
            raise InputError(
                f"data.filters: {self.name} returned {answer!r:.40}. It must return True to keep a "
                "document, False to drop it, or its new text."
            )
        return Verdict(text, None if answer else "dropped")
