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
from data_prep.objectives import custom
from pipeline.launch import preflight
from pipeline.recipe.files import SHIPPED

RECIPE = "@recipe"
"""The word in a command that stands for the recipe that is sent with it."""

_HOME = Path(__file__).parents[2]
_PACKAGES = ("pipeline", "data_prep", "training", "cluster")
_SEALED = "command.sealed"


def pack(folder: Path, contents: dict[str, Any], modules: list[Path]) -> dict[str, str]:
    """Fill a job's working folder, and return its environment."""
    skipped = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copy(_HOME / "lacuna.py", folder)
    for package in _PACKAGES:
        shutil.copytree(_HOME / package, folder / package, ignore=skipped)
    for recipe in SHIPPED.rglob("*.yaml"):  # and not the keys that may lie beside the launchers
        target = folder / "pipeline/configs" / recipe.relative_to(SHIPPED)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(recipe, target)
    module_folder = folder / custom.SUBMITTED
    module_folder.mkdir()
    for module in modules:
        if module.is_dir():
            shutil.copytree(module, module_folder / module.name, ignore=skipped, dirs_exist_ok=True)
        else:
            shutil.copy(module, module_folder)
    key = Fernet.generate_key()
    (folder / _SEALED).write_bytes(Fernet(key).encrypt(json.dumps(contents).encode()))
    return {preflight.SUBMITTED: key.decode()}


def unpack() -> list[str]:
    """On the cluster, open the sealed command, check its paths, and return its words."""
    key = os.environ[preflight.SUBMITTED]
    contents = json.loads(Fernet(key).decrypt((_HOME / _SEALED).read_bytes()))
    borrow(contents["environment"])
    for path, marker in contents["markers"].items():
        if not preflight.is_visible(marker):
            raise InputError(f"the cluster does not see the local path {path}. {preflight.SHARE}")
    if not contents["recipe"]:  # a command with a recipe says so after its own checks
        print(preflight.ACCEPTED, flush=True)
    recipe = Path(scratch.own(), "submitted.yaml")
    recipe.write_text(contents["recipe"], "utf-8")
    return [str(recipe) if word == RECIPE else word for word in contents["words"]]
