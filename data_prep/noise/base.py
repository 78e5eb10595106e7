"""What an objective is: a pure function from a window of the corpus to a stored row."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from data_prep.settings import Settings

Row = dict[str, np.ndarray]
"""One example: named sequences of token ids without padding. `original` is the clean one."""


@dataclass(frozen=True)
class Vocabulary:
    size: int
    special: tuple[int, ...]
    eos: int
    bos: int
    pad: int | None = None
    unk: int | None = None
    mask: int | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Vocabulary":
        return cls(**{**stored, "special": tuple(stored["special"])})


class Window(NamedTuple):
    """Consecutive tokens of the corpus, in which an end token follows each document."""

    tokens: np.ndarray
    starts_sentence: np.ndarray


class Objective(Settings):
    """An objective's recipe keys and its noise."""

    needs: ClassVar[tuple[str, ...]] = ("eos",)
    """The special tokens that it uses."""
    wraps: ClassVar[bool] = False
    """Whether a sequence stands between a start and an end token."""
    noisy: ClassVar[bool] = True
    """Whether a row depends on the generator."""

    @property
    def uses_sentences(self) -> bool:
        return False

    @abstractmethod
    def window(self, seq_len: int) -> tuple[int, int]:
        """The length of a window, and the distance from one to the next."""

    @abstractmethod
    def widths(self, seq_len: int) -> dict[str, int]:
        """The greatest length of each sequence of a row."""

    @abstractmethod
    def row(self, window: Window, vocabulary: Vocabulary, rng: np.random.Generator) -> Row: ...

    @abstractmethod
    def input_and_target(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        """What the model is given, and what it must produce."""
