"""A run keeps what its budget gave. Another budget gives it other steps, at its own pace."""

import bisect
import statistics

from data_prep.errors import InputError
from pipeline.recipe.files import over_shipped, section_of
from pipeline.recipe.schema import Recipe, validate
from pipeline.resolve import budget, choices
from pipeline.resolve.choices import Choices
from pipeline.run.folder import RunFolder
from training.settings import MAX_COUNT, ModelSettings, TrainSettings
from training.trackers import metrics

_RECENT_STEPS = 200
_NOISE = 0.15
"""Two timings of the same steps may differ by this share."""


def applied(recipe: Recipe, run: RunFolder, rows: int | None) -> Choices:
    """For a run whose choices are stored, and whose text has so many rows."""
    given, train = (run.state and run.state.given) or {}, recipe.train
    size = {"family": "", "size": section_of(given, "model").get("size", "auto")}
    size_before = validate(ModelSettings, size, "model.").size
    if recipe.model.size not in (None, size_before):
        raise InputError(
            f"{run.shown} has its shape, so model.size cannot change. Choose another out=."
        )
    if not train.budget:
        return Choices(recipe)
    keys = over_shipped(given) if size_before in (None, "auto") else given
    before = validate(TrainSettings, {"budget": section_of(keys, "train").get("budget")}, "train.")
    if train.budget_amount == before.budget_amount:
        return Choices(recipe)

    def at(steps: int) -> Recipe:
        return recipe.changed("train", steps=steps)

    def needed(steps: int) -> float:
        return budget.flops(at(steps)) + budget.teaching_flops(at(steps), rows)

    flops = train.budget_amount / (_seconds_per_flop(run) if train.budget_seconds else 1)
    lengths = range(1, MAX_COUNT + 1)
    steps = afforded = max(1, bisect.bisect(lengths, flops, key=needed))
    if run.state and run.state.given is None and train.budget_seconds:
        # It has no record of its budget, and the same command must go on with the same steps.
        steps = afforded = train.steps if abs(steps / train.steps - 1) < _NOISE else steps
    if rows:
        most = max(choices.most_passes(recipe), choices.passes(recipe, rows))
        steps = bisect.bisect(lengths, most, hi=steps, key=lambda n: choices.passes(at(n), rows))
    chosen = Choices(at(steps))
    if steps < afforded:
        chosen.lines.append(
            f"Chose train.steps={steps}: more than these {most:.1f} passes would only harm, so the "
            f"run ends before train.budget={train.budget}. Set train.steps to go further."
        )
    return chosen


def _seconds_per_flop(run: RunFolder) -> float:
    """Of its latest steps, with their share of an evaluation."""
    last = metrics.last_record(run.metrics).get("step", 0)
    recent = metrics.records_at(run.metrics, range(max(0, last - _RECENT_STEPS) + 1, last + 1))
    if not recent:
        raise InputError(
            f"{run.shown} has no metrics that tell its pace, so a time cannot be its new length. "
            "Give train.budget in FLOPs, or train.steps."
        )
    stored, step_s = run.recipe(), statistics.median(record["step_s"] for record in recent)
    middle = recent[len(recent) // 2]["step"]
    until = [budget.flops(stored.changed("train", steps=steps)) for steps in (middle, middle + 1)]
    evaluating = budget.evaluation_steps(stored) / stored.train.eval_every
    return step_s * (1 + min(evaluating, budget.EVALUATING)) / (until[1] - until[0])
