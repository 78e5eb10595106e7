"""How a run's evaluations are ranked, and which has been the best so far."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

STOPPED = "stopped_early"
"""The field of the record at which a run's patience ran out."""
EVALUATED = "valid_loss"
"""The field that every record with held-out scores has."""
OF_PART = "/"
"""Joins a held-out figure's field to the name of the source or file that it is of."""
_LOWER_IS_BETTER = ("loss", "valid_loss", "valid_mse")


def by_part(record: dict[str, Any], field: str = EVALUATED) -> dict[str, Any]:
    """A held-out figure of each source, or of each file of `data.valid`."""
    start = field + OF_PART
    return {key.removeprefix(start): v for key, v in record.items() if key.startswith(start)}


@dataclass(frozen=True)
class Ranking:
    field: str = EVALUATED
    """The one of a record by which steps are ranked."""
    borders: tuple[int, ...] = ()
    """The first steps of the phases whose scores cannot be compared with those before them."""

    @property
    def first_step(self) -> int:
        """That of the last such phase, in which alone the best step is looked for."""
        return max(self.borders, default=1)

    def phase(self, step: int) -> int:
        return bisect.bisect_right(self.borders, step)

    def score(self, record: dict[str, Any]) -> float | None:
        score = record.get(self.field)
        return score if score is not None and math.isfinite(score) else None

    def cost(self, score: float | None) -> float:
        """A number that is lower for a better score, and highest for none."""
        if score is None:
            return math.inf
        return score if self.field in _LOWER_IS_BETTER else -score

    def best_first(self, records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """Those that have a score. Of equal ones, the earliest comes first."""
        scored = (record for record in records if self.score(record) is not None)
        return sorted(scored, key=lambda record: (self.cost(record[self.field]), record["step"]))


@dataclass(frozen=True)
class Best:
    STEP: ClassVar[str] = "best_step"

    ranking: Ranking
    steered_at: int = 0
    """Patience counts anew after this step, since a higher rate makes scores worse for a while."""
    step: int | None = None
    """The best of the steps that have a checkpoint."""
    score: float | None = None
    to_beat: float | None = None
    """The best score after `steered_at`."""
    since: int = 0
    """The evaluations after that one."""

    @property
    def record(self) -> dict[str, Any]:
        return {self.STEP: self.step, "best_score": self.score, "since_best": self.since}

    def counts(self, record: dict[str, Any]) -> bool:
        return EVALUATED in record and record["step"] >= self.ranking.first_step

    def after(self, record: dict[str, Any]) -> "Best":
        """The best with one more evaluation, whose step is saved if it is the new best."""
        best, score, cost = self, self.ranking.score(record), self.ranking.cost
        if cost(score) < cost(self.score):
            best = replace(best, step=record["step"], score=score)
        if record["step"] <= self.steered_at:
            return best
        if self.to_beat is None or cost(score) < cost(self.to_beat):
            return replace(best, to_beat=score, since=0)
        return replace(best, since=self.since + 1)

    def is_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.since >= patience
