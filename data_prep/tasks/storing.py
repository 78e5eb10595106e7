"""A task's rows as shards, and its validation examples beside them."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from data_prep import seeds
from data_prep.io import storage
from data_prep.objectives.base import Row, Vocabulary
from data_prep.shards.manifest import FOLDER, Manifest
from data_prep.shards.tars import Shard, write_shard
from data_prep.tasks.fields import Example

_EXAMPLES = "valid-examples.jsonl"
_SHARD_ROWS = 1 << 16


def write(
    folder: str,
    rows: dict[str, list[Row]],
    counts: dict[str, dict[str, int]],
    valid: Sequence[Example],
    vocabulary: Vocabulary,
    seed: int,
) -> Manifest:
    """`rows` and `counts` are those of the splits `train` and `valid`."""
    FOLDER.begin(folder)
    shards = {split: _shards(folder, split, rows[split], seed) for split in rows}
    tokens = {split: [len(row["original"]) for row in rows[split]] for split in rows}
    splits = {s: counts[s] | {"tokens": sum(tokens[s]), "rows": len(rows[s])} for s in rows}
    lines = (json.dumps(asdict(example)) + "\n" for example in valid)
    storage.write(storage.join(folder, _EXAMPLES), "".join(lines))
    manifest = Manifest(
        documents=sum(split["documents"] for split in splits.values()),
        tokens=sum(split["tokens"] for split in splits.values()),
        splits=splits,
        holdout="documents" if valid else "none",
        sources=[],
        seq_len=max(tokens["train"]),
        vocabulary=vocabulary,
        train=[shards["train"]],
        valid=shards["valid"],
    )
    manifest.save(folder)
    return manifest


def _shards(folder: str, split: str, rows: list[Row], seed: int) -> list[Shard]:
    rows = [rows[index] for index in seeds.generator(seed, "task", split).permutation(len(rows))]
    shards = []
    for number, start in enumerate(range(0, len(rows), _SHARD_ROWS)):
        part = rows[start : start + _SHARD_ROWS]
        widths = {name: max(len(row[name]) for row in part) for name in part[0]}
        limit = 1 + max(int(values.max()) for row in part for values in row.values())
        shards.append(write_shard(folder, f"{split}-000-{number:06d}.tar", part, widths, limit))
    return shards


def validation_examples(folder: str) -> list[Example]:
    lines = storage.read(storage.join(folder, _EXAMPLES)).splitlines()
    return [Example(**json.loads(line)) for line in lines]
