"""The published model that a model stems from, and that one's licence."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

CARD = "README.md"


class Origin(NamedTuple):
    base_model: str | None = None
    """A hub name, and never a path of the user's."""
    license: str | None = None
    """Spelt as the Hub's metadata spells it."""


def read(hf: Any, folder: str) -> Origin:
    """Read it from a model's card. A folder passes on what its own card says."""
    from huggingface_hub import metadata_load

    metadata = {}
    with suppress(OSError, ValueError, yaml.YAMLError):  # a model need have no sound card
        metadata = metadata_load(hf.utils.cached_file(folder, CARD)) or {}
    base = metadata.get("base_model") if os.path.isdir(folder) else folder
    return Origin(_first(base), _first(metadata.get("license")))


def _first(value: object) -> str | None:
    """The Hub takes one name or a list of them."""
    value = next(iter(value), None) if isinstance(value, list) else value
    return value if isinstance(value, str) else None
