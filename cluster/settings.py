"""The recipe keys that say where training runs."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class ClusterError(Exception):
    """The cluster cannot give what the recipe asks of it."""


class WorkerError(Exception):
    """A worker died without an exception of its own."""


class ClusterSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    workers: int = Field(1, ge=1)
    """Training processes: one for each GPU, or several that share the cores."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs if there are any."""
    address: str | None = None
    """A running Ray cluster, as `host:port` or `auto`; null starts an embedded one."""
