"""What the timing jobs of `training.trial` tell their driver. Importing it loads no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepTimed:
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


@dataclass(frozen=True)
class TrialsFinished:
    """Every trial's steps have been sent."""

    is_last = True


@dataclass(frozen=True)
class AllReduceTimed:
    world_size: int
    bytes_per_s: float
    """The bus bandwidth, as NCCL's tests define it: what each link carries."""

    is_last = True
