"""The metrics of how evenly a mixture's routers use their experts."""

import numpy as np

from training.trackers.base import Record


def load_metrics(tokens: np.ndarray, in_full: bool) -> Record:
    """Those of a step in which the experts took these [layers, experts] tokens.

    A layer's load is its busiest expert's tokens over the mean. A dead expert took none.
    """
    if not tokens.any():
        return {}
    record = {
        "expert_load": (tokens.max(1) / tokens.mean(1)).round(3).tolist(),
        "dead_experts": int((tokens == 0).sum()),
    }
    return record | ({"expert_tokens": tokens.astype(int).tolist()} if in_full else {})
