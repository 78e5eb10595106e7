"""What a MODEL argument names: a run's folder, a `transformers` folder or a hub name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from data_prep import scratch, storage
from data_prep.errors import InputError
from training.hub.export import CONFIG


@contextmanager
def located(name: str) -> Iterator[str]:
    """Yield a local folder or a hub name."""
    if not storage.exists(name):
        first = name.partition("/")[0]
        # A mistyped path is not for the hub's ears.
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or storage.exists(first):
            raise InputError(f"{name} does not exist")
        yield name
        return
    names = storage.names(name)
    if CONFIG not in names and "recipe.yaml" in names:
        if not storage.exists(storage.join(name, "model", CONFIG)):
            raise InputError(
                f"the run {name} has no model yet. Finish it, or use `lacuna export` on it."
            )
        name = storage.join(name, "model")
    elif CONFIG not in names:
        raise InputError(f"{name} is neither a run's folder nor a model's: it has no {CONFIG}")
    if storage.is_local(name):
        yield storage.absolute(name)
        return
    with scratch.folder() as copy:
        for file in storage.names(name):
            if file.endswith((".json", ".txt", ".model", ".safetensors")):
                storage.copy(storage.join(name, file), storage.join(copy, file))
        yield copy
