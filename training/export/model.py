"""What every export format is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from training.architecture import Architecture
from training.families.base import Family


@dataclass(frozen=True)
class TrainedModel:
    family: Family
    arch: Architecture
    weight: Callable[[str], np.ndarray]
    """Reads one weight by its name, so that a large model need not be held whole."""
    tokenizer: str
    """The URL of the run's tokenizer folder."""
    card: str
    """The model card, in Markdown."""
    lacuna_family: str
    """The family whose objective it was trained with, which says how to use it."""
    task_settings: dict[str, Any] | None = None
    """The lengths with which a fine-tuned model's examples were encoded."""
    generation: dict[str, Any] | None = None
    """The search settings of a model that was fine-tuned to write."""
