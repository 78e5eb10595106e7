"""Finds the stored row at any position of a run, without replaying those before it.

Step N's global batch is the positions from (N - 1) × batch_size on. Pass P over the corpus reads
copy P of the shards as it is stored. When the copies run out they are read again, with their
shards, blocks and each block's rows in a new order. Shards that another seed made get a new order
from the first pass on. An online objective's rows are stored clean, and get their noise here, from
the pass and the position in it.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

from data_prep import seeds
from data_prep.errors import InputError
from data_prep.io import ranges
from data_prep.objectives.base import Objective, Row, Window
from data_prep.shards.manifest import Manifest
from data_prep.shards.tars import RowReader, Shard, read_block
from training.job.train_job import Mix, Phase, TrainJob


class Place(NamedTuple):
    """Where a row is stored, and the key of its noise."""

    shard: Shard
    block: int
    row: int
    key: tuple[int | str, int]


class Rows:
    """`train` and `valid` read whole blocks, which suits a reader of every row.

    A worker among several asks for `train_only` or `valid_only` its own positions.
    """

    def __init__(
        self,
        folder: str,
        manifest: Manifest,
        objective: Objective | None,
        seed: int,
        data_seed: int | None = None,
    ) -> None:
        self._folder, self._manifest = folder, manifest
        self._objective, self._seed = objective, seed
        self._data_seed = seed if data_seed is None else data_seed
        self._passes_as_stored = len(manifest.train) if seed == self._data_seed else 0
        self.per_pass = manifest.splits["train"]["rows"]
        self._block = lru_cache(4)(partial(read_block, folder))
        self._reader = RowReader(folder, shards_are_alike=objective is not None)
        self._shards_of = lru_cache(2)(self._order_shards)
        self._rows_of = lru_cache(4)(self._order_rows)
        self._valid_starts = [0, *accumulate(shard.rows for shard in manifest.valid)]

    def train(self, position: int) -> Row:
        return self.at(self.train_place(position))

    def valid(self, index: int) -> Row:
        return self.at(self.valid_place(index))

    def train_only(self, positions: Iterable[int]) -> Iterator[Row]:
        """Read the rows at these positions, and little else."""
        return self._only(list(map(self.train_place, positions)))

    def valid_only(self, indexes: Iterable[int]) -> Iterator[Row]:
        return self._only(list(map(self.valid_place, indexes)))

    def at(self, place: Place) -> Row:
        return self._noised(self._block(place.shard, place.block)[place.row], *place.key)

    def blocks(self, positions: range) -> Iterator[tuple[Shard, int, Sequence[int]]]:
        """The stored blocks that hold these positions, each with the numbers of those rows."""
        every_copy = (len(self._manifest.train) + 1) * self.per_pass
        position, stop = positions.start, min(positions.stop, positions.start + every_copy)
        while position < stop:
            epoch, index = divmod(position, self.per_pass)
            shard, block, row = _find(*self._shards_of(epoch), index)
            stored, order = self._rows_of(shard, block, epoch)
            rows = order[row : row + stop - position]
            yield shard, stored, rows
            position += len(rows)

    def _only(self, places: list[Place]) -> Iterator[Row]:
        wanted: dict[tuple[Shard, int], set[int]] = {}
        for shard, block, row, _ in places:
            wanted.setdefault((shard, block), set()).add(row)

        def read(block: tuple[Shard, int]) -> dict[int, Row]:
            rows = sorted(wanted[block])
            return dict(zip(rows, self._reader.read(*block, rows), strict=True))

        stored = dict(zip(wanted, ranges.each(read, list(wanted), self._folder), strict=True))
        return (self._noised(stored[shard, block][row], *key) for shard, block, row, key in places)

    def _noised(self, stored: Row, *key: int | str) -> Row:
        if not (self._objective and self._objective.online):
            return stored
        rng = seeds.generator(self._data_seed if key[0] == "valid" else self._seed, "online", *key)
        objective = self._objective.for_scoring() if key[0] == "valid" else self._objective
        return objective.row(Window.from_row(stored), self._manifest.vocabulary, rng)

    def _order_shards(self, epoch: int) -> tuple[list[Shard], list[int]]:
        copies = self._manifest.train
        shards = copies[epoch % len(copies)]
        if epoch >= self._passes_as_stored:
            order = seeds.generator(self._seed, "shards", epoch).permutation(len(shards))
            shards = [shards[index] for index in order]
        return shards, [0, *accumulate(shard.rows for shard in shards)]

    def _order_rows(self, shard: Shard, block: int, epoch: int) -> tuple[int, Sequence[int]]:
        """The stored block that takes this one's place in a pass, and its rows' order."""
        if epoch < self._passes_as_stored:
            return block, range(shard.rows_in(block))
        key = (self._seed, "blocks", epoch, shard.name)
        full = shard.rows // shard.block_rows
        if block < full:  # a short last block stays last
            block = seeds.permuted(block, full, *key)
        return block, seeds.generator(*key, block).permutation(shard.rows_in(block)).tolist()

    def train_place(self, position: int) -> Place:
        epoch, index = divmod(position, self.per_pass)
        shard, block, row = _find(*self._shards_of(epoch), index)
        stored, order = self._rows_of(shard, block, epoch)
        return Place(shard, stored, order[row], (epoch, index))

    def valid_place(self, index: int) -> Place:
        return Place(*_find(self._manifest.valid, self._valid_starts, index), ("valid", index))


class MixedRows(Rows):
    """Mixes the sources as it reads them, so that one set of shards serves any weights.

    Each source goes through its own passes, over the first rows of its first copy. Those are a
    random sample of it.
    """

    def __init__(
        self,
        mix: Mix,
        folder: str,
        manifest: Manifest,
        objective: Objective | None,
        seed: int,
        data_seed: int | None = None,
    ) -> None:
        super().__init__(folder, manifest, objective, seed, data_seed)
        sizes = list(manifest.parts["train"].values())
        weights = mix.weights or sizes
        if len(weights) != len(sizes):
            raise InputError(f"data.input needs one weight for each of the {len(sizes)} sources")
        self._block = lru_cache(2 * len(sizes))(partial(read_block, folder))
        self._weights: list[int] = []
        self._sources: list[Rows] = []
        for weight, size, end in zip(weights, sizes, accumulate(sizes), strict=True):
            if size:
                rows = max(1, round(mix.share * size))
                shards = list(_within(manifest.train[0], end - size, rows))
                own = replace(manifest, train=[shards], splits={"train": {"rows": rows}})
                self._sources.append(Rows(folder, own, objective, seed, data_seed))
                self._weights.append(max(1, round(weight / sum(weights) * 2**40)))

    def train_place(self, position: int) -> Place:
        source, index = _drawn(position, self._weights)
        return self._sources[source].train_place(index)._replace(key=(source, index))

    def blocks(self, positions: range) -> Iterator[tuple[Shard, int, Sequence[int]]]:
        start, stop, left = positions.start, positions.stop, sum(self._weights)
        for source, weight in zip(self._sources, self._weights, strict=True):
            own = range(start * weight // left, stop * weight // left)
            yield from source.blocks(own)
            start, stop, left = start - own.start, stop - own.stop, left - weight


def rows_of_phase(job: TrainJob, phase: Phase, manifest: Manifest) -> Rows:
    stored = phase.shards, manifest, job.noise, job.seed, job.data_seed
    return MixedRows(job.mix, *stored) if job.mix and job.noise else Rows(*stored)


def _drawn(position: int, weights: list[int]) -> tuple[int, int]:
    """The source of a position, and how many earlier positions it has.

    Each source takes evenly spaced positions of those that the sources before it have left.
    """
    source, left = 0, sum(weights)
    while True:
        before, after = (n * weights[source] // left for n in (position, position + 1))
        if after > before:
            return source, before
        position, left, source = position - before, left - weights[source], source + 1


def _within(shards: list[Shard], first: int, count: int) -> Iterator[Shard]:
    """The shards of so many rows from one shard's first on. The last is cut short."""
    for shard in shards:
        if first <= 0 < first + count:
            yield replace(shard, rows=min(shard.rows, first + count))
        first -= shard.rows


class Sample(NamedTuple):
    """The held-out rows on which one source, or one file of `data.valid`, is scored."""

    name: str
    rows: range
    stands_for: float
    """How many rows of that text each one represents."""


def held_out_samples(manifest: Manifest, count: int) -> list[Sample]:
    """So many rows in all. Each part gets an equal share, or what a small one can fill of it."""
    parts = manifest.parts.get("valid") or {"": manifest.splits["valid"]["rows"]}
    sizes, taken = {name: size for name, size in parts.items() if size}, {}
    for number, name in enumerate(sorted(sizes, key=sizes.__getitem__)):
        taken[name] = min(sizes[name], max(1, count // (len(sizes) - number)))
        count -= taken[name]
    return [
        Sample(name, range(end - size, end - size + taken[name]), size / taken[name])
        for (name, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True)
    ]


def _find(shards: list[Shard], starts: list[int], index: int) -> tuple[Shard, int, int]:
    which = bisect.bisect_right(starts, index) - 1
    return shards[which], *divmod(index - starts[which], shards[which].block_rows)
