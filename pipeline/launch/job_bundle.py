"""What a submitted job takes along: our code, the user's modules, and the command, sealed.

Ray shows and logs a job's command and environment, and keeps its files. So the command and the
storage keys are a sealed file, whose key alone is in the environment.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from cryptography.fernet import Fernet

from cluster.credentials import borrow
from data_prep.errors import InputError
from data_prep.io import scratch
from data_prep.objectives.custom import SUBMITTED as MODULES
from pipeline.launch import preflight
from pipeline.recipe.files import SHIPPED

RECIPE = "@recipe"
"""Stands in a command for the recipe that travels with it."""

_HOME = Path(__file__).parents[2]
_PACKAGES = ("pipeline", "data_prep", "training", "cluster")
_SEALED = "command.sealed"


def pack(folder: Path, contents: dict[str, Any], modules: list[Path]) -> dict[str, str]:
    """Fill a job's working folder, and return its environment."""
    skipped = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copy(_HOME / "lacuna.py", folder)
    for package in _PACKAGES:
        shutil.copytree(_HOME / package, folder / package, ignore=skipped)
    shutil.copytree(SHIPPED, folder / "pipeline/configs", dirs_exist_ok=True)
    (folder / MODULES).mkdir()
    for module in modules:
        if module.is_dir():
            shutil.copytree(
                module, folder / MODULES / module.name, ignore=skipped, dirs_exist_ok=True
            )
        else:
            shutil.copy(module, folder / MODULES)
    key = Fernet.generate_key()
    (folder / _SEALED).write_bytes(Fernet(key).encrypt(json.dumps(contents).encode()))
    return {preflight.SUBMITTED: key.decode()}


def unpack() -> list[str]:
    """On the cluster: the command's words."""
    key = os.environ[preflight.SUBMITTED]
    contents = json.loads(Fernet(key).decrypt((_HOME / _SEALED).read_bytes()))
    borrow(contents["environment"])
    for path, mark in contents["marks"].items():
        if not preflight.sees(mark):
            raise InputError(f"the cluster does not see the local path {path}. {preflight.SHARE}")
    if not contents["recipe"]:  # the others have checks of their own to come
        print(preflight.ACCEPTED, flush=True)
    recipe = Path(scratch.own(), "submitted.yaml")
    recipe.write_text(contents["recipe"], "utf-8")
    return [str(recipe) if word == RECIPE else word for word in contents["words"]]
