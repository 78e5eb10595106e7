"""Finds the stored row at any position of a run, without replaying those before it.

Step N's global batch is the positions from (N - 1) × batch_size on. Pass P over the corpus reads
copy P of the shards as it is stored. When the copies run out they are read again, with their
shards, blocks and each block's rows in a new order. An online objective's rows are stored clean,
and get their noise here, from the pass and the position in it.
"""

import bisect
from functools import lru_cache
from itertools import accumulate

from data_prep import seeds
from data_prep.objectives import online
from data_prep.objectives.base import Objective, Row
from data_prep.shards.manifest import Manifest
from data_prep.shards.tars import Shard, read_block


class Rows:
    def __init__(
        self, folder: str, manifest: Manifest, objective: Objective | None, seed: int
    ) -> None:
        self._objective = objective
        self._folder = folder
        self._manifest = manifest
        self._seed = seed
        self.per_pass = manifest.splits["train"]["rows"]
        self._block = lru_cache(4)(self._read)
        self._shards_of = lru_cache(2)(self._order_shards)

    def train(self, position: int) -> Row:
        epoch, index = divmod(position, self.per_pass)
        stored = self._row(*self._shards_of(epoch), index, epoch)
        return self._noised(stored, epoch, index)

    def valid(self, index: int) -> Row:
        shards = self._manifest.valid
        stored = self._row(shards, [0, *accumulate(shard.rows for shard in shards)], index, 0)
        return self._noised(stored, "valid", index)

    def _noised(self, stored: Row, *key: int | str) -> Row:
        if not (self._objective and self._objective.online):
            return stored
        rng = seeds.generator(self._seed, "online", *key)
        return self._objective.row(online.to_window(stored), self._manifest.vocabulary, rng)

    def _order_shards(self, epoch: int) -> tuple[list[Shard], list[int]]:
        copies = self._manifest.train
        shards = copies[epoch % len(copies)]
        if epoch >= len(copies):
            order = seeds.generator(self._seed, "shards", epoch).permutation(len(shards))
            shards = [shards[index] for index in order]
        return shards, [0, *accumulate(shard.rows for shard in shards)]

    def _row(self, shards: list[Shard], starts: list[int], index: int, epoch: int) -> Row:
        which = bisect.bisect_right(starts, index) - 1
        shard = shards[which]
        block, row = divmod(index - starts[which], shard.block_rows)
        return self._block(shard, block, epoch)[row]

    def _read(self, shard: Shard, block: int, epoch: int) -> list[Row]:
        if epoch < len(self._manifest.train):
            return read_block(self._folder, shard, block)
        key = (self._seed, "blocks", epoch, shard.name)
        full = shard.rows // shard.block_rows
        if block < full:  # a short last block stays last
            block = seeds.permuted(block, full, *key)
        rows = read_block(self._folder, shard, block)
        return [rows[index] for index in seeds.generator(*key, block).permutation(len(rows))]
