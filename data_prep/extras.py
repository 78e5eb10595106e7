"""Imports the libraries that only an extra installs."""

import importlib
from typing import Any

from data_prep.errors import InputError


def from_web_extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs the package {module.partition('.')[0]}. Install it on every machine: "
            "pip install 'lacuna-pretrain[web]'"
        ) from None
