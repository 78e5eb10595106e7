"""How a global batch is divided among workers and forward passes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """Every worker makes equally many forward passes."""

    workers: int
    accumulation: int
    size: int

    @classmethod
    def of(cls, rows: int, workers: int, most: int) -> "Split":
        """Divide so many rows into micro-batches of at `most` so many."""
        local = -(-rows // workers)
        accumulation = -(-local // most)
        return cls(workers, accumulation, -(-local // accumulation))

    def positions(self, rows: int, rank: int) -> list[range]:
        """The positions in the global batch of each of a worker's micro-batches."""
        mine = range(rank * rows // self.workers, (rank + 1) * rows // self.workers)
        return [mine[i * self.size : (i + 1) * self.size] for i in range(self.accumulation)]
