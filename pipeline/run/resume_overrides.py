"""A user's changes to a run that has begun to learn, and their record in `steering.json`."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from data_prep.errors import InputError
from data_prep.io import storage
from pipeline.recipe.schema import Recipe
from pipeline.run.folder import RunFolder
from training.checkpoint import checkpoints
from training.optim.schedule import Change, Schedule

VERSION = 1
NAME = "steering.json"


def _load(run: RunFolder) -> dict[str, Any]:
    if not storage.exists(run / NAME):
        return {"first_steps": None, "changes": [], "history": []}
    stored = storage.read_json(run / NAME)
    storage.check_version(run / NAME, stored, VERSION)
    return stored


def schedule(run: RunFolder) -> Schedule:
    stored = _load(run)
    return Schedule(stored["first_steps"], tuple(Change(**c) for c in stored["changes"]))


def history(run: RunFolder) -> list[dict[str, Any]]:
    return _load(run)["history"]


def steer(recipe: Recipe, run: RunFolder, note: Callable[[str], None]) -> None:
    """Do and record what `recipe` asks. The same request again, as after a crash, does nothing."""
    if not run.has_trained:
        storage.remove(run / NAME)
    earlier, old, asked = (
        history(run),
        schedule(run),
        recipe.resume.model_dump(mode="json"),
    )
    first = old.first_steps or (run.recipe() if run.has_trained else recipe).train.steps
    last_back = [entry["asked"] for entry in earlier if entry["went_back"]][-1:]
    back = recipe.resume.step if [asked] != last_back else None
    kept = tuple(change for change in old.changes if back is None or change.after < back)
    wanted = _wanted(recipe, Schedule(first, kept))
    if back is None and not wanted:
        return

    after = _starting_step(run, back, note)
    # An older checkpoint may have to stand in for a damaged one: what was set for later stays.
    after = max([after, *(change.after for change in kept)])
    _check(recipe, wanted, after)
    new = Schedule(first, kept + tuple(Change(after, key, wanted[key]) for key in wanted))
    _set_aside(run, after if back else None, f"superseded/{len(earlier) + 1}", note)
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "after": after,
        "went_back": back is not None,
        "asked": asked,
        "set": wanted,
    }
    storage.write_json(
        run / NAME, {"version": VERSION, **asdict(new), "history": [*earlier, entry]}
    )
    rate = new.learning_rate(after + 1, recipe.train) if after < recipe.train.steps else 0
    changes = "".join(f", {key}={value}" for key, value in wanted.items())
    note(f"Steered: from step {after} on{changes}. The next learning rate is {rate:.3g}.")


def _wanted(recipe: Recipe, schedule: Schedule) -> dict[str, Any]:
    """What is asked for and does not hold yet, in the order in which it applies."""

    def values(key: str) -> list[Any]:
        return [change.value for change in schedule.changes if change.key == key]

    wanted: dict[str, Any] = {}
    if recipe.train.steps != [schedule.first_steps, *values("train.steps")][-1]:
        wanted["train.steps"] = recipe.train.steps
    if recipe.resume.lr is not None and [recipe.resume.lr] != values("resume.lr")[-1:]:
        wanted["resume.lr"] = recipe.resume.lr
    skipped = [span for spans in values("resume.skip") for span in spans]
    if spans := [list(span) for span in recipe.resume.skip if list(span) not in skipped]:
        wanted["resume.skip"] = spans
    return wanted


def _starting_step(run: RunFolder, back: int | None, note: Callable[[str], None]) -> int:
    root = run / "checkpoints"
    if back is not None:
        run.checkpoint(back).verify()
        return back
    saved = checkpoints.latest_valid(root, note)
    if run.has_model and not saved:
        raise InputError(
            f"{run.shown} has no checkpoint left to go on from. "
            f"Start a new run with model.init={run.shown}."
        )
    return saved.step if saved else 0


def _check(recipe: Recipe, wanted: dict[str, Any], after: int) -> None:
    for first, last in wanted.get("resume.skip", []):
        if first <= after:
            raise InputError(
                f"resume.skip={first}-{last}: the run has learnt up to step {after}. "
                f"Add resume.step=N to go back to a checkpoint before step {first}."
            )
        if first > recipe.train.steps:
            raise InputError(f"resume.skip={first}-{last} is past train.steps={recipe.train.steps}")
    if "resume.lr" in wanted and after >= recipe.train.steps:
        raise InputError("resume.lr: the run is finished. Raise train.steps, or add resume.step=N.")


def _set_aside(run: RunFolder, back: int | None, name: str, note: Callable[[str], None]) -> None:
    """Move away the model, and on going `back` all that came after that step."""
    root, moved = run / "checkpoints", run.has_model
    if moved:
        storage.move(run / "model", run / f"{name}/model")
    if back is not None and (newer := [step for step in checkpoints.steps_in(root) if step > back]):
        if storage.exists(metrics := run / "metrics.jsonl"):
            storage.write(run / f"{name}/metrics.jsonl", storage.read(metrics))
        for step in reversed(newer):
            there = checkpoints.folder_of(run / f"{name}/checkpoints", step)
            storage.move(checkpoints.folder_of(root, step), there)
        moved = True
    if moved:
        note(f"What this replaces is in {storage.join(run.shown, name)}.")
