"""The recipe keys that say where training runs."""

import math
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

_MOST_WORKERS = 100_000
_MOST_SECONDS = 10**9


class ClusterSettings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    workers: int = Field(1, ge=1, le=_MOST_WORKERS)
    """Training processes: one for each GPU, or several that share the cores."""
    min_workers: int | None = Field(None, ge=1, le=_MOST_WORKERS)
    """Go on with as few as this while nodes are missing; when null, wait for them all."""
    tensor_parallel: int = Field(1, ge=1, le=1024)
    """Split each layer over this many workers of one node. It must divide `workers` and
    `min_workers`, which still count all processes."""
    context_parallel: int = Field(1, ge=1, le=1024)
    """Split each row over this many workers. Times `tensor_parallel`, it must divide `workers`,
    `min_workers` and `model.heads`."""
    expert_parallel: int = Field(1, ge=1, le=1024)
    """Spread a mixture's experts over this many workers. It must divide `model.experts`, and
    times `tensor_parallel` it must divide `workers` and `min_workers`."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs if there are any."""
    cores: int | None = Field(None, ge=1, le=4096)
    """Cores for each worker. When null, CPU workers share all that there are."""
    address: str | None = None
    """A running Ray cluster, as `host:port` or `auto`; null starts an embedded one."""
    start_timeout: float = Field(10, ge=0, le=_MOST_SECONDS)
    """Seconds to wait at the start for a cluster that has too few nodes, before refusing. While
    its autoscaler is starting nodes, the wait goes on for up to half an hour more."""
    max_failures: int = Field(3, ge=0)
    """How often one command replaces workers that died, hung or crashed."""
    max_preemptions: int | None = Field(None, ge=0)
    """The same for workers that were given notice; without limit when null."""
    hang_timeout: float = Field(900, ge=1, le=_MOST_SECONDS)
    """Seconds without a forward pass after which a worker counts as hung."""

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.fewest_workers > self.workers:
            raise ValueError(
                f"cluster.min_workers={self.min_workers} is above cluster.workers={self.workers}"
            )
        for key, count in (("workers", self.workers), ("min_workers", self.fewest_workers)):
            if count % self.group_size:
                above = count + -count % self.group_size
                raise ValueError(
                    f"cluster.{key}={count} is not a multiple of {self.group_keys}. It counts all "
                    f"processes. {self._dividing(math.gcd(self.workers, self.fewest_workers))} "
                    f"would divide it, and so would cluster.{key}={above}."
                )
        return self

    def _dividing(self, workers: int) -> str:
        """The keys to lower, so that groups of this many workers are whole."""
        tensor = math.gcd(workers, self.tensor_parallel)
        sizes = {key: math.gcd(workers // tensor, size) for key, size in self._sizes.items()}
        sizes["tensor_parallel"] = tensor
        return " ".join(f"cluster.{k}={n}" for k, n in sizes.items() if n != self._sizes[k])

    @property
    def _sizes(self) -> dict[str, int]:
        return {key: size for key, size in self if key.endswith("_parallel")}

    @property
    def group_size(self) -> int:
        """A run starts, shrinks and grows by so many workers."""
        return self.tensor_parallel * math.lcm(self.context_parallel, self.expert_parallel)

    @property
    def group_keys(self) -> str:
        """The keys from which `group_size` follows, for a message."""
        keys = [f"cluster.{key}={size}" for key, size in self._sizes.items() if size > 1]
        return keys[0] if len(keys) == 1 else f"{self.group_size}, for {' with '.join(keys)}"

    @property
    def fewest_workers(self) -> int:
        return self.min_workers or self.workers
