"""Which windows of a stream go into which shard, and in what order.

The stream is cut into windows, and those into short runs. A copy's runs are permuted over the
whole corpus and dealt to its shards, which shuffle their rows. So a shard mixes text from
everywhere, by a bounded number of ranged reads and with no data passing through Beam.
"""

from dataclasses import dataclass

from data_prep import seeds
from data_prep.noise.base import Window
from data_prep.stream import Stream

_MIN_SHARD_TOKENS = 1 << 20
_MAX_SHARD_TOKENS = 1 << 24
_WANTED_SHARDS = 64
_READS_PER_SHARD = 4096


@dataclass(frozen=True)
class Packing:
    """Depends on the stream's length alone, never on how many processes do the work."""

    stream: Stream
    length: int
    stride: int

    @property
    def rows(self) -> int:
        # The stream's last token is an end token, which makes no row by itself.
        return -(-max(len(self.stream) - 1, 0) // self.stride)

    @property
    def shards(self) -> int:
        tokens = min(max(len(self.stream) // _WANTED_SHARDS, _MIN_SHARD_TOKENS), _MAX_SHARD_TOKENS)
        return min(self.rows, -(-len(self.stream) // tokens))

    def windows(self, shard: int, *key: int | str) -> list[tuple[int, Window]]:
        """A shard's windows in their stored order, each with its number in the stream."""
        run_rows = -(-self.rows // (self.shards * _READS_PER_SHARD))
        runs = -(-self.rows // run_rows)
        slots = range(shard * runs // self.shards, (shard + 1) * runs // self.shards)
        windows = []
        for run in sorted(seeds.permuted(slot, runs, *key, "runs") for slot in slots):
            rows = range(run * run_rows, min((run + 1) * run_rows, self.rows))
            read = self.stream.read(rows[0] * self.stride, rows[-1] * self.stride + self.length)
            for index, row in enumerate(rows):
                span = slice(index * self.stride, index * self.stride + self.length)
                windows.append((row, Window(read.tokens[span], read.starts_sentence[span])))
        order = seeds.generator(*key, "rows", shard).permutation(len(windows))
        return [windows[index] for index in order]
