"""The paths in a run's folder. No other module spells them."""

from dataclasses import dataclass
from typing import Self

from data_prep.io import storage


class _Part:
    """A file or folder of a run, which reads as its URL."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, run: "RunPaths", owner: type) -> str:
        return run / self.name


RECIPE = "recipe.yaml"


@dataclass(frozen=True)
class RunPaths:
    shown: str
    """The folder as the user wrote it."""
    url: str

    recipe_file = _Part(RECIPE)
    provenance = _Part(".lacuna.json")
    branch = _Part("branch.json")
    lease = _Part(".lease")
    log = _Part("lacuna.log")
    tokenizer = _Part("tokenizer")
    tokens = _Part("tokens")
    dropped = _Part("dropped")
    shards = _Part("shards")
    noised_examples = _Part(".examples.json")
    phase_data = _Part("phase-data")
    init = _Part("init")
    teacher = _Part("teacher")
    logits = _Part("logits")
    checkpoints = _Part("checkpoints")
    metrics = _Part("metrics.jsonl")
    metrics_parts = _Part("metrics.jsonl.parts")
    tensorboard = _Part("tensorboard")
    trackers = _Part("trackers.json")
    events = _Part("events.jsonl")
    resume_overrides = _Part("steering.json")
    superseded = _Part("superseded")
    model = _Part("model")
    scores = _Part("scores.json")
    predictions = _Part("predictions.jsonl")
    comparison = _Part("comparison.json")
    report = _Part("report.html")
    scaling = _Part("scaling")
    forecast = _Part("forecast.json")
    forecast_plot = _Part("forecast.svg")

    @classmethod
    def at(cls, out: str) -> Self:
        return cls(out, storage.absolute(out))

    def __truediv__(self, name: str) -> str:
        return storage.join(self.url, name)

    @property
    def parts(self) -> list[str]:
        """The URL of every file and folder that a run can hold at its top."""
        return [self / part.name for part in vars(RunPaths).values() if isinstance(part, _Part)]

    def show(self, url: str) -> str:
        """A URL within the run, written as the user wrote the folder."""
        return storage.join(self.shown, url.removeprefix(self.url).lstrip("/"))
