"""PIQA (Bisk et al., 2020): which of two solutions reaches a goal. It is posed as ARC is."""

from training.eval.zero_shot import arc

BENCHMARK = arc.BENCHMARK._replace(
    summary="physical common sense",
    fields={"pair_field": "goal", "options_field": ["sol1", "sol2"]},
)
