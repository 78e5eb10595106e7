"""The model families. Each is an objective, an architecture and a `transformers` class."""

from training.families.bart import Bart
from training.families.base import Family
from training.families.gpt import Gpt2

FAMILIES: dict[str, Family] = {"gpt2": Gpt2(), "bart": Bart()}
