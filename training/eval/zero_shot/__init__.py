"""Benchmarks that need no fine-tuning, posed as lm-evaluation-harness poses them.

To add one, write a `ZeroShot` in a file of its own and add a line to `ZERO_SHOT`.
"""

from training.eval.zero_shot import arc, blimp, lambada, piqa

ZERO_SHOT = {
    "blimp": blimp.BENCHMARK,
    "lambada": lambada.BENCHMARK,
    "piqa": piqa.BENCHMARK,
    "arc": arc.BENCHMARK,
}
