"""The settings that hold in each phase of a run, and the steps that its tokens or epochs take."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.io.secrets import hidden_in
from data_prep.settings import DataSettings, Weighted
from pipeline import display
from pipeline.recipe.schema import Recipe
from training.job.train_job import Phase
from training.settings import MAX_BATCH, MAX_COUNT, PhaseSettings, TrainSettings

_Run = TypeVar("_Run", bound=RunPaths)
_MAX_STAIRS = 128
_TAKEN_AS_GIVEN = {"from_step", "batch_size", "dropout", "rope_base"}


class ResolvedPhase(NamedTuple):
    from_step: int
    data: DataSettings
    batch_size: int
    dropout: float
    has_own_shards: bool = False
    rope_base: float | None = None
    """Where it is not the model's first."""
    stored_paths: Sequence[str] = ()
    """Its paths as a stored recipe has them, without their secrets."""
    steps: int = 0
    """How many the run takes in it. Only `reached` counts them."""

    @property
    def tokens(self) -> int:
        """Those that all its batches have room for."""
        return self.steps * self.batch_size * self.data.seq_len

    @property
    def shards_name(self) -> str:
        """Phases with the same text, weights and length share shards. The run's own have none."""
        return self._name(self.stored_paths) if self.has_own_shards else ""

    def _name(self, paths: Sequence[str]) -> str:
        shape = [self.data.seq_len, list(paths), self.data.weights]
        return hashlib.sha256(json.dumps(shape).encode()).hexdigest()[:12]

    def folder(self, run: _Run) -> _Run:
        """Where its shards are."""
        if not self.has_own_shards:
            return run
        url = storage.join(run.phase_data, self.shards_name)
        by_whole_urls = storage.join(run.phase_data, self._name(self.data.paths))  # earlier runs'
        if by_whole_urls != url and storage.exists(by_whole_urls):
            url = by_whole_urls
        return run.at(run.show(url))

    def for_workers(self, run: RunPaths) -> Phase:
        settings = self.from_step, self.data.seq_len, self.batch_size, self.dropout
        return Phase(*settings, self.folder(run).shards, self.rope_base, self.shards_name)

    @property
    def identity(self) -> list[object]:
        """All that decides what is learnt in it, in a form that the stored recipe gives too."""
        urls = list(map(storage.public, self.data.paths)) if self.has_own_shards else []
        settings = [self.from_step, self.batch_size, self.dropout, self.rope_base]
        return [*settings, self.data.seq_len, urls, self.data.weights]


def all_phases(recipe: Recipe) -> list[ResolvedPhase]:
    """The settings from step 1, and from each change on, whether that is reached or not."""
    first = recipe.data
    phases = [ResolvedPhase(1, first, recipe.train.batch_size, recipe.model.dropout)]
    for change in recipe.train.phases:
        data = _changed_data(phases[-1].data, change)
        keys = change.model_dump(include=_TAKEN_AS_GIVEN, exclude_none=True)
        is_own = any(getattr(data, k) != getattr(first, k) for k in ("seq_len", "paths", "weights"))
        phases.append(phases[-1]._replace(data=data, has_own_shards=is_own, **keys))
    stored = hidden_in([phase.data.paths for phase in phases])
    phases = [p._replace(stored_paths=paths) for p, paths in zip(phases, stored, strict=True)]
    return _ramped(phases, recipe.train)


def _ramped(phases: list[ResolvedPhase], train: TrainSettings) -> list[ResolvedPhase]:
    """Divide the phases where the ramp's batch grows. One that has no step is left out."""
    stairs = min((train.batch_size - 1) // train.ramp_batch_size, train.ramp_steps, _MAX_STAIRS)
    rise = train.batch_size - train.ramp_batch_size
    limits = {
        1 + train.ramp_steps * stair // stairs: train.ramp_batch_size + rise * stair // stairs
        for stair in range(stairs)
    }
    limits[1 + train.ramp_steps if stairs else 1] = MAX_BATCH
    by_step = {phase.from_step: phase for phase in phases}
    phase, limit, ramped = by_step[1], limits[1], []
    for step in sorted({*by_step, *limits}):
        phase, limit = by_step.get(step, phase), limits.get(step, limit)
        ramped.append(phase._replace(from_step=step, batch_size=min(phase.batch_size, limit)))
    return ramped


def _changed_data(data: DataSettings, change: PhaseSettings) -> DataSettings:
    if change.input:
        data = data.model_copy(update={"input": change.input, "prepared": None})
    if change.weights:
        if len(change.weights) != len(data.paths):
            raise InputError(
                f"train.phases: the phase from step {change.from_step:,} has {len(change.weights)} "
                f"weights, and needs one for each of the {len(data.paths)} entries of data.input"
            )
        pairs = zip(data.paths, change.weights, strict=True)
        data = data.model_copy(update={"input": [Weighted(path=p, weight=w) for p, w in pairs]})
    return data.model_copy(update={"seq_len": change.seq_len or data.seq_len})


def reached(recipe: Recipe) -> tuple[ResolvedPhase, ...]:
    """The phases that have at least one step."""
    begun = [phase for phase in all_phases(recipe) if phase.from_step <= recipe.train.steps]
    ends = [*(phase.from_step for phase in begun[1:]), recipe.train.steps + 1]
    return tuple(p._replace(steps=end - p.from_step) for p, end in zip(begun, ends, strict=True))


def in_phase(recipe: Recipe, phase: ResolvedPhase | None = None) -> Recipe:
    """The recipe of a run that is in this phase throughout, or else in its largest."""
    phase = phase or max(reached(recipe), key=lambda each: (each.data.seq_len, each.batch_size))
    recipe = recipe.changed("train", batch_size=phase.batch_size, phases=[], ramp_steps=0)
    return recipe.changed("model", dropout=phase.dropout).changed(
        "data", seq_len=phase.data.seq_len
    )


def with_steps(recipe: Recipe, rows: int | None) -> Recipe:
    """The recipe with the `train.steps` for its tokens, or for its epochs if `rows` are known."""
    train = recipe.train
    left = train.epochs * rows * recipe.data.seq_len if train.epochs and rows else train.tokens
    if not left:
        return recipe
    phases = all_phases(recipe)
    for phase, following in zip(phases, [*phases[1:], None], strict=True):
        each = phase.batch_size * phase.data.seq_len
        steps = phase.from_step - 1 + math.ceil(left / each)
        if not following or steps < following.from_step:
            break
        left -= (following.from_step - phase.from_step) * each
    if steps > MAX_COUNT:
        key = "epochs" if train.epochs else "tokens"
        raise InputError(f"train.{key} would take {steps:,} steps, and the limit is {MAX_COUNT:,}")
    return recipe.changed("train", steps=steps)


def check(recipe: Recipe) -> None:
    """Refuse phases that the model or its task cannot have."""
    train, tags = recipe.train, recipe.objective.language_tags
    changes_base = any(change.rope_base for change in train.phases)
    if recipe.task.name and (changes_base or any(change.changes_data for change in train.phases)):
        raise InputError("train.phases: in fine-tuning, a phase changes batch_size or dropout only")
    if recipe.data.source_share and any(change.input or change.weights for change in train.phases):
        raise InputError("train.phases: with data.source_share, no phase changes input or weights")
    if changes_base and "rope_base" not in recipe.family.own_keys:
        raise InputError(
            f"train.phases has a rope_base, but a {recipe.model.family} has no rotary positions"
        )
    for phase in reached(recipe):
        about = f"train.phases: the phase from step {phase.from_step:,} has"
        length, most = phase.data.seq_len, recipe.model.max_positions
        if phase.has_own_shards and length > most and not recipe.family.relative_positions:
            raise InputError(
                f"{about} seq_len={length}, above model.max_positions={most}. "
                "Change either, or set train.phases=null."
            )
        if phase.has_own_shards and tags and len(phase.data.paths) not in (0, len(tags)):
            raise InputError(f"{about} not one entry of input for each of objective.languages")
    unreached = [change.from_step for change in train.phases if change.from_step > train.steps]
    if unreached:
        display.note(
            f"The phase from step {unreached[0]:,} is not reached in {train.steps:,} steps."
        )


def check_past(recipe: Recipe, stored: Recipe, step: int) -> None:
    """Refuse a change to the phases under which the run has trained, up to this step."""
    ours, theirs = (
        [phase.identity for phase in all_phases(each) if phase.from_step <= step]
        for each in (recipe, stored)
    )
    if ours != theirs:
        raise InputError(
            f"train.phases: the run has learnt up to step {step:,}, so the phases up to there must "
            f"stay as they were. Begin a new one at step {step + 1:,} or later, or add "
            "resume.step=N to go back."
        )
