"""The rungs of a ladder: a run in small, with the same proportions and on the same rows."""

import bisect
import json
import math
from typing import Any

from pipeline.recipe.files import flatten
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import choices
from pipeline.resolve.budget import flops
from pipeline.resolve.rules import DEPTH_POWER
from pipeline.resolve.size import weights_in_layers
from pipeline.studies.trials import Study, Trial, word

_SCALES = [2 ** (-step / 16) for step in range(128, -1, -1)]
"""Of the width, from the narrowest."""
_NARROWEST = 16
_GRAIN = 8
"""A GPU's attention kernel needs heads whose width is a multiple of this."""
_BATCH_POWER = 0.4
"""The best batch grows with about this power of the tokens."""
_FEWEST_ROWS = 4
_ALWAYS_GIVEN = (
    *choices.OF_SHARDS,
    *("data.seq_len", "train.batch_size", "train.warmup_steps", "train.ramp_steps"),
    *("train.phases", "train.eval_examples"),
)
"""The keys that Lacuna would otherwise choose anew for a rung."""
_NEVER_GIVEN = ("out", "cluster.", "train.eval_every", "train.keep_best")


def tokens(recipe: Recipe) -> int:
    return sum(phase.tokens for phase in reached(recipe))


def rung(run: Recipe, share: float) -> Recipe:
    """The run with this share of its FLOPs, and as many tokens for each weight of its layers.

    A model that is continued, or that `transformers` computes, keeps its shape.
    """

    def excess(scale: float) -> float:
        small = _narrowed(run, scale)
        length = weights_in_layers(small) / weights_in_layers(run)
        return math.log(length * flops(small) / (share * flops(run)))

    small = run
    if not run.imported:
        above = bisect.bisect(_SCALES, 0.0, key=excess)
        nearest = min(_SCALES[max(0, above - 1) : above + 1], key=lambda scale: abs(excess(scale)))
        small = _narrowed(run, nearest)
    return _shortened(small, share * flops(run) / flops(small))


def trial(study: Study, asked: Recipe, rung: Recipe, prepared: str) -> Trial:
    """The user's own words, with the keys in which the rung differs, on another run's shards."""
    before, keys = (dict(flatten(each.model_dump(mode="json"))) for each in (asked, rung))
    own = ("tokenizer.", "model.") if rung.imported else ()  # they come with the model
    given = {
        key: value
        for key, value in keys.items()
        if (value != before.get(key) or key in _ALWAYS_GIVEN)
        and not key.startswith((*_NEVER_GIVEN, *own))
    }
    given |= {f"train.{key}": None for key in ("benchmarks", "milestones", "stop_at", "patience")}
    given |= {"model.size": None, "data.prepared": prepared}
    shown = ["train.steps"] if rung.imported else ["model.hidden", "train.steps"]
    words = [word(key, value) for key, value in given.items() if key not in shown]
    return study.trial({key: json.dumps(keys[key]) for key in shown}, words)


def _narrowed(run: Recipe, scale: float) -> Recipe:
    """Its heads stay about as wide, and it still suits its parallelism and FP8."""
    model, arch, parts = run.model, run.architecture(), run.cluster.tensor_parallel
    scale = max(scale, min(1, _NARROWEST / model.hidden))

    def scaled(size: float, grain: int) -> int:
        return grain * max(1, round(size * scale / grain))

    def depth(layers: int) -> int:
        return max(min(layers, 2), round(layers * scale**DEPTH_POWER))

    sharing = model.heads // (model.kv_heads or model.heads)
    heads = scaled(model.heads, math.lcm(parts * sharing, run.parallelism.row_workers))
    head_grain = math.lcm(_GRAIN, run.grain(1) // parts)
    hidden = scaled(model.hidden, head_grain * heads)
    keys: dict[str, Any] = {
        "hidden": hidden,
        "heads": heads,
        "layers": depth(model.layers),
        "ffn": scaled(arch.ffn * hidden / (model.hidden * scale), run.grain(_GRAIN)),
        "kv_heads": model.kv_heads and heads // sharing,
        "head_size": model.head_size and scaled(arch.query_width / heads, head_grain),
        "decoder_layers": model.decoder_layers and depth(model.decoder_layers),
        "embedding": arch.embedding and scaled(arch.embedding, _GRAIN),
    }
    return run.changed("model", **keys) if hidden < model.hidden else run


def _shortened(run: Recipe, share: float) -> Recipe:
    """With this share of its tokens. Its schedule and its phases keep their proportions."""
    train = run.train

    def batch(rows: int) -> int:
        return max(min(rows, _FEWEST_ROWS), round(rows * share**_BATCH_POWER))

    ratio = share * train.batch_size / batch(train.batch_size)
    steps = max(1, int(train.steps * ratio))
    phases = {}
    for phase in train.phases:
        first, size = math.ceil((phase.from_step - 1) * ratio) + 1, phase.batch_size
        phases[first] = phase.model_copy(
            update={"from_step": first, "batch_size": size and batch(size)}
        )
    return run.changed(
        "train",
        steps=steps,
        tokens=None,
        epochs=None,
        batch_size=batch(train.batch_size),
        phases=list(phases.values()),
        ramp_steps=round(train.ramp_steps * ratio),
        ramp_batch_size=batch(train.ramp_batch_size),
        head_steps=math.ceil(train.head_steps * ratio),
        warmup_steps=max(round(train.warmup_steps * ratio), min(train.warmup_steps, steps // 10)),
    )
