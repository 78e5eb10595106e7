"""`lacuna forecast`: a run's final held-out loss, from a ladder of small runs on its shards."""

from collections.abc import Sequence
from typing import Any

from data_prep.errors import InputError, RunError
from data_prep.io.secrets import hidden_in
from pipeline import display
from pipeline.launch import ray_workers
from pipeline.recipe.phases import in_phase, reached
from pipeline.recipe.schema import Recipe
from pipeline.report import forecast as stored
from pipeline.resolve import budget, choices, defaults
from pipeline.resolve.hardware import Hardware, of_workers
from pipeline.resolve.run import ResolvedRun
from pipeline.resolve.size import weights_in_layers
from pipeline.stages import run as stages
from pipeline.studies import ladder, scaling_law
from pipeline.studies.scaling_law import Estimate
from pipeline.studies.trials import Study

_RUNGS, _FEWEST_RUNGS = 4, 3
_LARGEST, _RATIO, _ALL = 0.1, 2.5, 0.2
"""The largest rung's share of the run, its ratio to the next, and the most that all may take."""
_FEWEST_STEPS, _ENOUGH_STEPS = 3, 100
"""Those of the largest rung."""
_LATE_FALL = 2.2
"""How many times its forecast fall a masked model's loss may take, once it learns from context."""


def forecast(recipe: str, words: Sequence[str]) -> stored.Forecast:
    """Prepare the run, train its ladder, and store the forecast in its folder."""
    study = Study(recipe, words, "forecast", muted="has no effect")
    asked = study.load()
    if asked.task.name:
        raise InputError("a forecast is for pretraining. `lacuna sweep` tries a task's settings.")
    if not (asked.data.valid or asked.data.holdout):
        raise InputError("a forecast is of the held-out loss. Give data.valid or data.holdout.")
    resolved = ResolvedRun(defaults.load(recipe, words))
    run = resolved.folder
    stored.FILE.check(run.forecast)
    stored.PLOT.check(run.forecast_plot)
    hardware = of_workers(asked.cluster) if asked.train.budget_seconds else None
    _rungs(resolved.recipe, hardware)  # it refuses too short a run, before any work

    with ray_workers.sharing_one_connection(asked.cluster):
        stages.settle(resolved)
        real = resolved.recipe.model_copy(update={"vocabulary": run.manifest.vocabulary})
        rungs = {ladder.trial(study, asked, r, study.run.shown): r for r in _rungs(real, hardware)}
        study.prepare(list(rungs))
        study.train(list(rungs))
    ended = {trial: rung for trial, rung in rungs.items() if trial.result}
    if len(ended) < _FEWEST_RUNGS:
        error = next(trial.error for trial in reversed(rungs) if trial.error)
        kind = InputError if isinstance(error, InputError) else RunError
        raise kind(f"only {len(ended)} of the {len(rungs)} rungs have finished: {error}")

    losses = [(trial.result or {})["valid_loss"] for trial in ended]
    rows = run.manifest.splits["train"]["rows"]
    loss, low, high = _estimate(real, list(ended.values()), losses, rows)
    result = {"valid_loss": loss, "low": low, "high": high} | _size(real)
    result["passes"] = choices.passes(real, rows)
    result["rungs"] = [
        _size(rung) | {"valid_loss": own, "out": trial.folder.url}
        for (trial, rung), own in zip(ended.items(), losses, strict=True)
    ]
    stored.store(run, hidden_in(result))
    return result | {"out": run.url, "plot": run.forecast_plot}


def _size(recipe: Recipe) -> dict[str, Any]:
    parameters, steps = recipe.architecture().parameters, recipe.train.steps
    tokens, flops = ladder.tokens(recipe), budget.flops(recipe)
    return {"flops": flops, "parameters": parameters, "tokens": tokens, "steps": steps}


def _rungs(run: Recipe, hardware: Hardware | None) -> list[Recipe]:
    """From the smallest. With `hardware`, the budget is a time, in which small runs do less."""

    def cost(recipe: Recipe) -> float:
        if not hardware:
            return budget.flops(recipe)
        phases = reached(recipe)
        return sum(p.steps * budget.step_seconds(in_phase(recipe, p), hardware) for p in phases)

    for largest in (_LARGEST * 0.9**times for times in range(40)):
        rungs = [ladder.rung(run, largest / _RATIO**number) for number in range(_RUNGS)]
        distinct = {budget.flops(rung): rung for rung in rungs}
        if rungs[0].train.steps < _FEWEST_STEPS or len(distinct) < _FEWEST_RUNGS:
            break
        if sum(map(cost, distinct.values())) <= _ALL * cost(run):
            return [distinct[flops] for flops in sorted(distinct)]
    raise InputError(
        f"a fifth of this run's {run.train.steps:,} steps is too little for a forecast"
    )


def _estimate(run: Recipe, rungs: list[Recipe], losses: list[float], rows: int) -> Estimate:
    """The law is fitted to what each rung would have reached on text that is always new."""

    def passes(recipe: Recipe) -> float:  # under fresh noise, each pass has only some as targets
        return choices.passes(recipe, rows) * recipe.objective.predicted

    def repeating(recipe: Recipe) -> float:
        weights = weights_in_layers(recipe)
        return scaling_law.repeating(passes(recipe), weights, rows * recipe.data.seq_len)

    flops, tokens = list(map(budget.flops, rungs)), ladder.tokens(rungs[-1])
    fresh = [loss / repeating(rung) for loss, rung in zip(losses, rungs, strict=True)]
    found = scaling_law.extrapolate(flops, fresh, tokens, budget.flops(run))
    if rungs[-1].train.steps < _ENOUGH_STEPS:
        display.note(
            f"Warning: the largest rung has only {rungs[-1].train.steps} steps, so this forecast "
            "is rough, and its interval may be too narrow."
        )
    if run.objective.noisy and scaling_law.is_early(tokens):
        display.note(
            "Warning: a model that fills gaps learns late to use the context, and rungs this small "
            "may not have. The run may then end far lower, which the interval allows for."
        )
        late = fresh[-1] * (found.loss / fresh[-1]) ** _LATE_FALL
        found = found._replace(low=min(found.low, late))
    if passes(run) <= 1:
        return found
    # The run exports its best step, so further passes cannot leave it worse than the first did.
    first = scaling_law.extrapolate(flops, fresh, tokens, budget.flops(run) / passes(run))
    return scaling_law.raised(found, min(found.loss * repeating(run), first.loss) - found.loss)


def describe(result: stored.Forecast) -> str:
    """The ladder and the forecast, as a table."""

    def row(name: str, run: dict[str, Any]) -> list[str]:
        counts = (f"{run[key]:,}" for key in ("parameters", "tokens"))
        return [name, *counts, f"{run['flops']:.2e}", f"{run['valid_loss']:.3f}"]

    rungs = [row(f"Rung {number}", rung) for number, rung in enumerate(result["rungs"], 1)]
    head = ["", "Parameters", "Tokens", "FLOPs", "Held-out loss"]
    lines = [
        display.columns([head, *rungs, row("Forecast", result)]),
        f"The held-out loss should end from {result['low']:.3f} to {result['high']:.3f}.",
    ]
    if result["passes"] > 1:
        lines.append(f"That allows for its {result['passes']:.1f} passes over the text.")
    plot = hidden_in(result["plot"])
    return "\n".join([*lines, f"The plot is {plot}. `lacuna run` with the same words trains it."])
