"""What a finished run measures of its model, once: a task's scores, and a student's figures."""

from typing import Any

from data_prep.io import storage
from data_prep.shards.manifest import Manifest
from data_prep.tasks.storing import validation_examples
from pipeline.display import Display, columns
from pipeline.recipe.schema import Recipe
from pipeline.run.folder import RunFolder
from pipeline.stages import train
from training.eval import tasks

SCORES, PREDICTIONS, COMPARISON = "scores.json", "predictions.jsonl", "comparison.json"


def forget(run: RunFolder) -> None:
    for name in (SCORES, PREDICTIONS, COMPARISON):
        storage.remove(run / name)


def stored(run: RunFolder) -> dict[str, Any]:
    files = {"scores": run / SCORES, "comparison": run / COMPARISON} if run.has_model else {}
    return {name: storage.read_json(url) for name, url in files.items() if storage.exists(url)}


def conclude(recipe: Recipe, run: RunFolder, display: Display) -> dict[str, Any]:
    missing = {"scores", "comparison"} - set(stored(run)) if run.has_shards else set()
    if (
        recipe.task.name
        and "scores" in missing
        and (examples := validation_examples(run / "shards"))
    ):
        task = type(recipe.task).model_validate({"name": recipe.task.name})
        scores = tasks.score(
            run / "model", examples, task, None, recipe.data.language, run / PREDICTIONS, display
        )
        storage.write_json(run / SCORES, scores)
    if recipe.teacher and "comparison" in missing:
        from training.eval.student import compare

        job = train.job_of(recipe, run, Manifest.load(run / "shards"))
        storage.write_json(run / COMPARISON, compare(job, run.checkpoint(recipe.train.steps)))
    found = stored(run)
    if "comparison" in found:
        display.note(side_by_side(found["comparison"]))
    if "scores" in found:
        display.note(f"Scores: {tasks.describe(found['scores'], ', ')}.")
    return found


def side_by_side(figures: dict[str, Any]) -> str:
    def row(title: str, key: str, form: str, remark: str = "") -> list[str]:
        values = (figures[side][key] for side in ("teacher", "student"))
        return [title, *("-" if value is None else f"{value:{form}}" for value in values), remark]

    share = figures["student"]["parameters"] / figures["teacher"]["parameters"]
    agreement = "-" if figures["agreement"] is None else f"{figures['agreement']:.1f}%"
    return columns(
        [
            ["", "Teacher", "Student", ""],
            row("Parameters", "parameters", ",", f"{share:.0%}"),
            row("Inference, tokens/s", "tokens_per_s", ",.0f", f"{figures['speedup']:.2f} times"),
            row("Held-out loss", "loss", ".3f"),
            ["Agreement", "", agreement, ""],
        ]
    )
