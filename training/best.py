"""Which evaluation has been the best so far. The metrics hold it, so a resumed run knows it."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

STOPPED = "stopped_early"
"""The field of the last record of a run whose patience ran out."""
_LOWER_IS_BETTER = ("valid_loss", "valid_mse")


@dataclass(frozen=True)
class Best:
    STEP: ClassVar[str] = "best_step"

    field: str
    """The one of a record by which evaluations are ranked."""
    step: int = 0
    score: float | None = None
    since: int = 0
    """The evaluations after it."""

    @classmethod
    def of(cls, field: str, record: dict[str, Any]) -> "Best":
        """The one that an evaluated step's record names; none yet for an empty record."""
        step, since = record.get(cls.STEP, 0), record.get("since_best", 0)
        return cls(field, step, record.get("best_score"), since)

    @property
    def record(self) -> dict[str, Any]:
        return {self.STEP: self.step, "best_score": self.score, "since_best": self.since}

    def after(self, record: dict[str, Any]) -> "Best":
        """The best with one more evaluation. Of equal ones, the first counts."""
        score = record.get(self.field)
        score = score if score is not None and math.isfinite(score) else None
        sign = -1 if self.field in _LOWER_IS_BETTER else 1
        if self.score is None or (score is not None and sign * score > sign * self.score):
            return Best(self.field, record["step"], score)
        return Best(self.field, self.step, self.score, self.since + 1)
