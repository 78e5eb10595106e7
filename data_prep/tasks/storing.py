"""A task's rows as a run stores them, with its validation examples beside them."""

import json
from dataclasses import asdict
from typing import NamedTuple

from data_prep import seeds
from data_prep.io import storage
from data_prep.objectives.base import Row, Vocabulary
from data_prep.shards.manifest import FOLDER, Manifest
from data_prep.shards.tars import Shard, write_shard
from data_prep.tasks.base import Example

TEACHER = "teacher"
"""The field of a row that holds the teacher's outputs. A split with it says so in its counts."""
_EXAMPLES = "valid-examples.jsonl"
_SHARD_ROWS = 1 << 16


class Split(NamedTuple):
    examples: list[Example]
    rows: list[Row]
    unlabelled: list[Row]
    """Those of the `rows` whose target a teacher has yet to give."""
    own_counts: dict[str, int]
    """Those of its task. `cut` is how many examples lost tokens."""

    @property
    def counts(self) -> dict[str, int]:
        rows = len(self.rows)
        tokens = sum(len(row["original"]) for row in self.rows)
        return {"documents": len(self.examples), **self.own_counts, "tokens": tokens, "rows": rows}


def write(folder: str, train: Split, valid: Split, vocabulary: Vocabulary, seed: int) -> Manifest:
    """Fill a run's shards folder."""
    counts = {"train": train.counts, "valid": valid.counts}
    if TEACHER in train.rows[0]:
        counts["train"][TEACHER] = len(train.rows)
    FOLDER.begin(folder)
    lines = (json.dumps(asdict(example)) + "\n" for example in valid.examples)
    storage.write(storage.join(folder, _EXAMPLES), "".join(lines))
    manifest = Manifest(
        documents=sum(split["documents"] for split in counts.values()),
        tokens=sum(split["tokens"] for split in counts.values()),
        splits=counts,
        holdout="documents" if valid.examples else "none",
        sources=[],
        seq_len=max(len(row["original"]) for row in train.rows),
        vocabulary=vocabulary,
        train=[_shards(folder, "train", train.rows, seed)],
        valid=_shards(folder, "valid", valid.rows, seed),
    )
    manifest.save(folder)
    return manifest


def _shards(folder: str, split: str, rows: list[Row], seed: int) -> list[Shard]:
    """Write a split's rows in a random order."""
    rows = [rows[index] for index in seeds.generator(seed, "task", split).permutation(len(rows))]
    shards = []
    for number, start in enumerate(range(0, len(rows), _SHARD_ROWS)):
        part = rows[start : start + _SHARD_ROWS]
        widths = {name: max(len(row[name]) for row in part) for name in part[0]}
        limit = 1 + max(int(values.max()) for row in part for values in row.values())
        shards.append(write_shard(folder, f"{split}-000-{number:06d}.tar", part, widths, limit))
    return shards


def validation_examples(folder: str) -> list[Example]:
    return [Example(**each) for each in storage.read_json_lines(storage.join(folder, _EXAMPLES))]
