"""Which weights to try, and those with the lowest loss by a law that is fitted to the trials.

The law is a sum of one convex curve for each source: more of a source helps less and less, and
repeating it harms. So it has one minimum, and needs only a few trials for each source.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from data_prep import seeds

Weights = tuple[float, ...]

_LEAST = 0.001
"""A source keeps this weight, or a tenth of its share of the text if that is less."""
_KNEES = (0.03, 0.3)
"""The weights, as shares of a source's greatest, around which its gain may level off."""
_RIDGE = 1e-3


class Space(NamedTuple):
    """The mixtures that a run may have."""

    passes: np.ndarray
    """How often the run would go over each source if it had no other."""
    most_passes: float

    @property
    def natural(self) -> np.ndarray:
        return (1 / self.passes) / (1 / self.passes).sum()

    @property
    def low(self) -> np.ndarray:
        return np.minimum(_LEAST, self.natural / 10)

    @property
    def high(self) -> np.ndarray:
        """A run that repeats all of its text often can still take twice a source's share."""
        return np.minimum(1, np.maximum(self.most_passes / self.passes, 2 * self.natural))

    def nearest(self, weights: np.ndarray) -> Weights:
        """The mixture in these proportions, as far as the bounds allow, to three digits."""
        low, high, weights = self.low, self.high, np.maximum(weights, 1e-12)

        def scaled(power: float) -> np.ndarray:
            return np.clip(weights * np.exp(power), low, high)

        power = optimize.brentq(lambda power: scaled(power).sum() - 1, -60, 60)
        return tuple(float(f"{weight:.3g}") for weight in scaled(power))

    @property
    def middle(self) -> np.ndarray:
        """Equal weights, but for the sources that are too scarce."""
        return np.array(self.nearest(np.minimum(self.high / 2, 1 / len(self.passes))))

    def around(self, centre: np.ndarray, spread: float, count: int) -> list[Weights]:
        """Mixtures in which each weight varies evenly, with this `spread` of its logarithm."""
        rng = seeds.generator("mixtures", count)
        steps = stats.norm.ppf((np.arange(count) + 0.5) / count, scale=spread)
        factors = np.exp([rng.permutation(steps) for _ in centre]).T
        return [self.nearest(centre * each) for each in factors]

    def terms(self, weights: np.ndarray) -> np.ndarray:
        """Those of the law. All but the first, one for each source, have no negative factor."""
        shares = weights / self.high
        gains = [-np.log1p(shares / knee) for knee in _KNEES]
        return np.concatenate([shares, *gains, [weights @ np.log1p(weights * self.passes)]])


def best(space: Space, tried: Sequence[Weights], losses: Sequence[float]) -> tuple[Weights, float]:
    """The law's best weights, and how far the trials typically lie off it."""
    terms, behind = np.array([space.terms(np.array(w)) for w in tried]), np.array(losses)
    behind -= behind.min()
    unit = float(np.median(behind)) or 1
    counts = 1 / (1 + behind / unit)  # the law must fit best where the loss is low
    design = (terms - np.average(terms, 0, counts**2)) * counts[:, None]
    wanted = (behind - np.average(behind, 0, counts**2)) * counts / unit
    size, sources = terms.shape[1], len(space.passes)
    lowest = np.where(np.arange(size) < sources, -np.inf, 0)
    rows = np.vstack([design, _RIDGE**0.5 * np.eye(size)]), np.append(wanted, np.zeros(size))
    factors = optimize.lsq_linear(*rows, (lowest, np.inf), "bvls").x

    high = space.high  # the search is in shares of these, which may differ by orders of magnitude
    found = optimize.minimize(
        lambda shares: factors @ space.terms(shares * high),
        np.array(tried[int(behind.argmin())]) / high,
        method="SLSQP",
        bounds=optimize.Bounds(space.low / high, 1),
        constraints=optimize.LinearConstraint(high, 1, 1),
    )
    misfit = np.linalg.norm(design @ factors - wanted) / np.linalg.norm(counts)
    return space.nearest(found.x * high), float(unit * misfit)
