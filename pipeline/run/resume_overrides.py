"""Changes to a run that has begun to train (`resume.*`, more steps), kept in `steering.json`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.io.run_paths import RunPaths
from pipeline.run import events
from pipeline.run.folder import RunFolder
from training.checkpoint import checkpoints
from training.export import huggingface
from training.optim.schedule import Change, Schedule
from training.settings import ResumeSettings, TrainSettings
from training.trackers import metrics

VERSION = 1
FILE = ownership.File(lambda url: ownership.is_json_with(url, "version", "changes", "history"))


@dataclass(frozen=True)
class Override:
    """A request that has passed its checks, and has yet to be applied."""

    after: int
    """The step from whose checkpoint training goes on."""
    went_back: bool
    asked: dict[str, Any]
    changes: dict[str, Any]
    schedule: Schedule


def _load(run: RunPaths) -> dict[str, Any]:
    if not storage.exists(run.resume_overrides):
        return {"first_steps": None, "changes": [], "history": []}
    stored = storage.read_json(run.resume_overrides)
    storage.check_version(run.resume_overrides, stored, VERSION)
    FILE.check(run.resume_overrides)
    return stored


def schedule(run: RunPaths) -> Schedule:
    stored = _load(run)
    return Schedule(stored["first_steps"], tuple(Change(**c) for c in stored["changes"]))


def history(run: RunPaths) -> list[dict[str, Any]]:
    return _load(run)["history"]


def pending(
    resume: ResumeSettings, train: TrainSettings, run: RunFolder, note: Callable[[str], None]
) -> Override | None:
    """What the settings ask for that does not hold yet. Nothing is written.

    The same request again, as after a crash, asks for nothing.
    """
    earlier, old, first_steps = [], Schedule(None), train.steps
    if run.has_trained:
        earlier, old = history(run), schedule(run)
        first_steps = old.first_steps or run.recipe().train.steps
    asked = resume.model_dump(mode="json")
    last_back = [entry["asked"] for entry in earlier if entry["went_back"]][-1:]
    back = resume.step if [asked] != last_back else None
    kept = tuple(change for change in old.changes if back is None or change.after < back)
    changes = _new_changes(resume, train.steps, Schedule(first_steps, kept))
    if back is None and not changes:
        return None

    # An older checkpoint may have to stand in for a damaged one: what was set for later stays.
    after = max([_starting_step(run, back, note), *(change.after for change in kept)])
    _check(changes, after, train.steps)
    added = tuple(Change(after, key, value) for key, value in changes.items())
    return Override(after, back is not None, asked, changes, Schedule(first_steps, kept + added))


def apply(
    override: Override | None, train: TrainSettings, run: RunFolder, note: Callable[[str], None]
) -> None:
    """Set aside what the override replaces, and record it."""
    if not run.has_trained:
        FILE.remove(run.resume_overrides)
    if not override:
        return
    earlier, after = history(run), override.after
    _set_aside(run, after if override.went_back else None, len(earlier) + 1, note)
    entry = {
        "time": events.now(),
        "after": after,
        "went_back": override.went_back,
        "asked": override.asked,
        "set": override.changes,
    }
    stored = {"version": VERSION, **asdict(override.schedule), "history": [*earlier, entry]}
    FILE.write_json(run.resume_overrides, stored)
    rate = override.schedule.learning_rate(after + 1, train) if after < train.steps else 0
    changes = "".join(f", {key}={value}" for key, value in override.changes.items())
    note(f"Steered: from step {after} on{changes}. The next learning rate is {rate:.3g}.")


def _new_changes(resume: ResumeSettings, steps: int, schedule: Schedule) -> dict[str, Any]:
    """The keys whose values the schedule lacks, in the order in which they apply."""

    def values(key: str) -> list[Any]:
        return [change.value for change in schedule.changes if change.key == key]

    changes: dict[str, Any] = {}
    if steps != [schedule.first_steps, *values("train.steps")][-1]:
        changes["train.steps"] = steps
    if resume.lr is not None and [resume.lr] != values("resume.lr")[-1:]:
        changes["resume.lr"] = resume.lr
    skipped = [span for spans in values("resume.skip") for span in spans]
    spans = [list(span) for span in resume.skip if list(span) not in skipped]
    if spans:
        changes["resume.skip"] = spans
    return changes


def _starting_step(run: RunFolder, back: int | None, note: Callable[[str], None]) -> int:
    if back is not None:
        run.checkpoint(back).verify()
        return back
    saved = checkpoints.latest_valid(run.checkpoints, note)
    if run.has_model and not saved:
        raise InputError(
            f"{run.shown} has no checkpoint left to go on from. "
            f"Start a new run with model.init={run.shown}."
        )
    return saved.step if saved else 0


def _check(changes: dict[str, Any], after: int, steps: int) -> None:
    for first, last in changes.get("resume.skip", []):
        if first <= after:
            raise InputError(
                f"resume.skip={first}-{last}: the run has learnt up to step {after}. "
                f"Add resume.step=N to go back to a checkpoint before step {first}."
            )
        if first > steps:
            raise InputError(f"resume.skip={first}-{last} is past train.steps={steps}")
    if "resume.lr" in changes and after >= steps:
        raise InputError("resume.lr: the run is finished. Raise train.steps, or add resume.step=N.")


def _set_aside(run: RunFolder, back: int | None, number: int, note: Callable[[str], None]) -> None:
    """Move away the model, and on going `back` also the checkpoints after that step."""
    aside = RunPaths.at(run.new_superseded(number))
    steps = checkpoints.steps_in(run.checkpoints)
    newer = [step for step in steps if back is not None and step > back]
    if run.has_model:
        huggingface.FOLDER.move(run.model, aside.model)
    if newer and storage.exists(run.metrics):
        metrics.copy(run.metrics, aside.metrics)
    for step in reversed(newer):
        checkpoints.set_aside(run.checkpoints, step, aside.checkpoints)
    if storage.exists(aside.url):
        note(f"What this replaces is in {run.show(aside.url)}.")
