"""What a worker tells its driver, in training and in a timing trial."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from training.checkpoint.parts import Part


class Note(NamedTuple):
    """A message for the user."""

    text: str


class Restored(NamedTuple):
    """The workers have their weights, at this ZeRO stage. It need not be the recipe's."""

    zero: int


class LogitsStored(NamedTuple):
    """The teacher's logits are in storage for so many of the rows that lacked them."""

    rows: int
    total: int


class StepFinished(NamedTuple):
    """One optimizer step is done, with this line for `metrics.jsonl`."""

    record: dict[str, Any]


class CheckpointPartSaved(NamedTuple):
    """One worker's file of a checkpoint is in storage."""

    step: int
    rank: int
    world_size: int
    part: "Part"
    state: dict[str, Any]
    """The checkpoint's `tokens_seen`, `skipped` and `counters`."""
    is_provisional: bool = False
    """Whether it is saved only for being the best so far."""


Event = Note | LogitsStored | Restored | StepFinished | CheckpointPartSaved


class StepTimed(NamedTuple):
    """One step of a trial, as the first worker saw it."""

    trial: str
    step: int
    zero: int
    tokens: int
    step_s: float
    data_s: float
    communication_s: float
    peak_bytes: int
    measures_speed: bool
    """Whether `step_s` is that of a real step: nothing waited for a GPU in order to time it."""
    measures_shares: bool
    """Whether `communication_s` is complete, which on a GPU takes that waiting."""
    is_last: bool = False
    """Whether it ends the last trial."""


class AllReduceTimed(NamedTuple):
    world_size: int
    bytes_per_s: float
    """The bus bandwidth, as NCCL's tests define it: what each link carries."""
    is_last: bool = True
