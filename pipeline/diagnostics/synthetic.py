"""Shards without a corpus, for measuring speed."""

from functools import partial

import numpy as np

from data_prep import seeds
from data_prep.objectives import online
from data_prep.objectives.base import Vocabulary, Window
from data_prep.shards.manifest import FOLDER, Manifest
from data_prep.shards.tars import write_shard
from pipeline.resolve.settings import Training


def write_synthetic_shards(training: Training, folder: str) -> Manifest:
    """Tokens with Zipf's frequencies, in sentences of 25, under the recipe's own noise."""
    tags = (3,) * len(training.objective.tags)
    vocabulary = Vocabulary(training.expected_vocabulary.size, (0, 1, 2, 3, 4), 2, 0, 1, 3, 4, tags)
    objective, seq_len, rng = training.objective, training.seq_len, seeds.generator("benchmark")
    length, _ = objective.window(seq_len)

    def window() -> Window:
        tokens = 4 + np.exp(rng.uniform(0, np.log(vocabulary.size - 4), length)).astype(np.int32)
        return Window(tokens, rng.random(length) < 1 / 25, rng.random(length) < 0.8)

    count = min(64 * training.train.batch_size, 4096)
    windows = (window()._replace(other=window()) for _ in range(count))
    if objective.online:
        rows, widths = map(online.to_row, windows), online.widths(objective, seq_len)
    else:
        noise = partial(objective.row, vocabulary=vocabulary, rng=rng)
        rows, widths = map(noise, windows), objective.widths(seq_len)
    FOLDER.begin(folder)
    shard = write_shard(folder, "train-0.tar", rows, widths, vocabulary.size)
    splits = {"train": {"rows": count}, "valid": {"rows": 0}}
    manifest = Manifest(0, 0, splits, "none", [], seq_len, vocabulary, [[shard]], [])
    manifest.save(folder)
    return manifest
