"""A run's last stage: scores its model, compares a student with its teacher, and sums it all up."""

import shlex
from typing import Any

from data_prep.settings import DataSettings
from data_prep.tasks.base import CHAT, EMBED, Example
from data_prep.tasks.settings import TaskSettings
from data_prep.tasks.storing import validation_examples
from pipeline import display
from pipeline.launch import ray_workers
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from pipeline.run import outputs
from pipeline.run.folder import COMPARISON, SCORES, RunFolder, ranking_of
from pipeline.stages import export
from training.eval import tasks
from training.eval.benchmarks import ZERO_SHOT
from training.job.best import Best, by_part
from training.trackers import metrics


def conclude(recipe: Recipe, run: RunFolder, step: int) -> dict[str, Any]:
    """Say how the run stands at its last step, and score its model if it has ended."""
    steps = recipe.train.steps
    measured = _measured(run, step)
    answer: dict[str, Any] = {"out": run.url, "model": None, "step": step} | measured
    display.note(f"Step {step} of {steps}{_describe(measured, bool(recipe.teacher))}.")
    if run.stopped_early(step):
        display.note(f"Stopped early: {recipe.train.patience} evaluations brought no new best.")
    elif step < steps:
        display.note("Stopped at train.stop_at. The same command with train.stop_at=null goes on.")
        return answer

    best = measured.get(Best.STEP) or step
    if best != step:
        exported = _measured(run, best) | {"loss": None, Best.STEP: best}
        by = ranking_of(recipe).field.removeprefix("valid_")
        figures = _describe(exported, bool(recipe.teacher))
        display.note(f"The model is that of step {best}, which had the best {by}{figures}.")
        answer |= exported | {"loss": measured["loss"]}
    parts = by_part(metrics.last_record(run.metrics, best, "valid_loss"))
    if listed := [f"{loss:.3f} on {name}" for name, loss in parts.items() if loss is not None]:
        display.note(f"Its held-out loss is {', '.join(listed)}.")
    before = answer.get("before", {}).get("valid_loss")
    if before and before < (answer["valid_loss"] or 0) and len(reached(recipe)) == 1:
        display.note(f"Warning: {recipe.model.init} has a lower held-out loss than this model.")
    if recipe.tokenizer.extend and recipe.model.init:
        display.note(
            f"{recipe.model.init} has other pieces, so only bits per byte compare with its. "
            "`lacuna eval lm MODEL FILE` gives them for both."
        )
    answer |= {"model": run.model} | _evaluate(recipe, run)
    place = run.show(run.model)
    if answer.get("scores", {}).get(tasks.ONE_ANSWER):
        display.note(f"The model is in {place}. {tasks.ONE_ANSWER_WARNING}")
    else:
        display.note(f"The model is in {place}. Try it:")
        display.note(f"  {_trial(recipe, shlex.quote(run.shown))}")
    return answer


def _trial(recipe: Recipe, run: str) -> str:
    """A command that uses a run's model."""
    if recipe.task.name == EMBED:
        return f"lacuna embed {run} FILE --to vectors.npy"
    if recipe.task.name == CHAT:
        return f"lacuna generate {run} 'What is a llama?'"
    if recipe.task.name:
        return f"lacuna predict {run} FILE --to labelled.csv"
    text = "It is a <mask> of" if "mask" in recipe.objective.needs else "It is a"
    return f"lacuna generate {run} {shlex.quote(text)}"


def _measured(run: RunFolder, step: int) -> dict[str, Any]:
    """The last losses and scores up to a step, and those `before` the first if there are any."""
    found = {
        key: metrics.last_record(run.metrics, step, key).get(key) for key in ("loss", "valid_loss")
    }
    evaluated = metrics.last_record(run.metrics, step, "valid_loss") if found["valid_loss"] else {}
    last = evaluated or metrics.last_record(run.metrics, step)
    optional = {
        "bits_per_byte": last.get("bits_per_byte"),
        "benchmarks": {key: last[key] for key in last if key.partition("_")[0] in ZERO_SHOT},
        "before": next(metrics.records(run.metrics), {}).get("before"),
        Best.STEP: run.best_step(step),
    }
    return found | {key: value for key, value in optional.items() if value}


def _describe(found: dict[str, Any], has_teacher: bool) -> str:
    """The figures that `_measured` gives, each after a comma."""
    before, scores = found.get("before", {}), found.get("benchmarks", {})

    def was(key: str, form: str) -> str:
        return f" (from {before[key]:{form}})" if before.get(key) is not None else ""

    loss = "distillation loss" if has_teacher else "loss"
    titles = {"loss": loss, "valid_loss": f"held-out {loss}", "bits_per_byte": "bits per byte"}
    parts = [
        f"{title} {found[key]:.3f}{was(key, '.3f')}"
        for key, title in titles.items()
        if found.get(key) is not None
    ]
    for name in filter(scores.__contains__, ZERO_SHOT):
        error = scores[f"{name}_stderr"] or 0
        shots = f"{scores[f'{name}_shots']}-shot " if f"{name}_shots" in scores else ""
        parts.append(f"{shots}{name} {scores[name]:.1f} ± {error:.1f}{was(name, '.1f')}")
    return "".join(f", {part}" for part in parts)


def forget(recipe: Recipe, run: RunFolder) -> None:
    """Delete the results of the model that the run is about to replace."""
    files = outputs.results(run, recipe)
    for url in sorted(files):  # the predictions first, since old ones are known by the scores
        files[url].remove(url)


def _evaluate(recipe: Recipe, run: RunFolder) -> dict[str, Any]:
    """Compute the results that the run has not stored yet, then show and return all of them."""
    stored = run.results()
    has_scores = recipe.score_names or recipe.task.name == CHAT
    if run.has_shards and has_scores and "scores" not in stored:
        _score(recipe, run)
    if run.has_shards and recipe.teacher and "comparison" not in stored:
        from training.eval.student import compare  # it loads torch

        job = jobs.train_job(recipe, run, run.manifest)
        saved = run.checkpoint(run.final_step(recipe.train.steps))
        COMPARISON.write_json(run.comparison, compare(job, saved))

    results = run.results()
    if "comparison" in results:
        display.note(_side_by_side(results["comparison"]))
    if "scores" in results:
        display.note(f"Scores: {tasks.describe(results['scores'], ', ')}.")
    return results


def _score(recipe: Recipe, run: RunFolder) -> None:
    examples = validation_examples(run.shards)
    if examples:
        tokens = run.manifest.splits["valid"]["tokens"]
        work = 2 * recipe.architecture().active_parameters * tokens
        with ray_workers.spreading(recipe.cluster, work) as spread:
            scores = _scores(recipe, run, examples, spread)
        export.add_scores(recipe, run, scores)
        SCORES.write_json(run.scores, scores)


def _scores(recipe: Recipe, run: RunFolder, examples: list[Example], spread: Any) -> dict[str, Any]:
    if recipe.task.name == CHAT:
        from training.eval.chat import score_conversations  # it loads torch

        data = DataSettings.model_validate({"seq_len": recipe.data.seq_len})
        return score_conversations(run.model, examples, data, display, spread)
    data = DataSettings.model_validate({"language": recipe.data.language})
    task = TaskSettings.model_validate({"name": recipe.task.name})
    evaluation = tasks.Evaluation(run.model, examples, data, task, display)
    return evaluation.score(evaluation.load(spread), run.predictions)


def _side_by_side(figures: dict[str, Any]) -> str:
    """A student's comparison with its teacher, as a table."""

    def row(title: str, key: str, form: str, remark: str = "") -> list[str]:
        values = (figures[side][key] for side in ("teacher", "student"))
        return [title, *("-" if value is None else f"{value:{form}}" for value in values), remark]

    share = figures["student"]["parameters"] / figures["teacher"]["parameters"]
    agreement = "-" if figures["agreement"] is None else f"{figures['agreement']:.1f}%"
    return display.columns(
        [
            ["", "Teacher", "Student", ""],
            row("Parameters", "parameters", ",", f"{share:.0%}"),
            row("Inference, tokens/s", "tokens_per_s", ",.0f", f"{figures['speedup']:.2f} times"),
            row("Held-out hard loss", "loss", ".3f"),
            ["Agreement", "", agreement, ""],
        ]
    )
