"""What a worker needs to run without Ray and without a corpus."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from data_prep import seeds
from data_prep.manifest import Manifest
from data_prep.noise import online
from data_prep.noise.base import Vocabulary, Window
from data_prep.shards import write_shard
from pipeline.recipe import Recipe


@dataclass
class Alone:
    gpu: int | None = None
    emit: Callable[[dict[str, Any]], None] = lambda _: None
    broadcast: Callable[[Any], Any] = lambda value: value
    rank: int = 0
    workers: int = 1
    local_workers: int = 1
    host: str = "127.0.0.1"

    def pulse(self) -> None:
        pass

    def must_leave(self) -> bool:
        return False


def write_synthetic_shards(recipe: Recipe) -> None:
    """Tokens with Zipf's frequencies, in sentences of 25, under the recipe's own noise."""
    vocabulary = Vocabulary(recipe.tokenizer.vocab_size, (0, 1, 2, 3, 4), 2, 0, 1, 3, 4)
    objective, seq_len, rng = recipe.objective, recipe.data.seq_len, seeds.generator("benchmark")
    length, _ = objective.window(seq_len)

    def window() -> Window:
        tokens = 4 + np.exp(rng.uniform(0, np.log(vocabulary.size - 4), length)).astype(np.int32)
        return Window(tokens, rng.random(length) < 1 / 25, rng.random(length) < 0.8)

    count = 64 * recipe.train.batch_size
    windows = (window()._replace(other=window()) for _ in range(count))
    if objective.online:
        rows, widths = map(online.to_row, windows), online.widths(objective, seq_len)
    else:
        noise = partial(objective.row, vocabulary=vocabulary, rng=rng)
        rows, widths = map(noise, windows), objective.widths(seq_len)
    folder = f"{recipe.out}/shards"
    shard = write_shard(folder, "train-0.tar", rows, widths, vocabulary.size)
    splits = {"train": {"rows": count}, "valid": {"rows": 0}}
    Manifest(0, 0, splits, "none", [], seq_len, vocabulary, [[shard]], []).save(folder)
