"""What a MODEL argument names: a run's folder, a `transformers` folder or a hub name."""

import re
import tempfile
from functools import cache

from data_prep.errors import InputError
from data_prep.io import scratch, storage
from training.export.huggingface import CONFIG


def located(name: str) -> str:
    """A local folder or a hub name."""
    if not storage.exists(name):
        first = name.partition("/")[0]
        # A mistyped path is not for the hub's ears.
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or storage.exists(first):
            raise InputError(f"{name} does not exist")
        return name
    names = storage.names(name)
    if CONFIG not in names and "recipe.yaml" in names:
        if not storage.exists(storage.join(name, "model", CONFIG)):
            if stages := [n for n in names if storage.exists(storage.join(name, n, "recipe.yaml"))]:
                raise InputError(f"{name} holds several runs. Name one: {', '.join(stages)}.")
            raise InputError(
                f"the run {name} has no model yet. Finish it, or use `lacuna export` on it."
            )
        name = storage.join(name, "model")
    elif CONFIG not in names:
        raise InputError(f"{name} is neither a run's folder nor a model's: it has no {CONFIG}")
    return storage.absolute(name) if storage.is_local(name) else _fetched(name)


@cache
def _fetched(url: str) -> str:
    copy = tempfile.mkdtemp(dir=scratch.own())
    for file in storage.names(url):
        if file.endswith((".json", ".txt", ".model", ".safetensors")):
            storage.copy(storage.join(url, file), storage.join(copy, file))
    return copy
