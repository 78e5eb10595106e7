"""A study's trials: ordinary runs that share their prepared data and their workers."""

import json
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from data_prep import cache_keys
from data_prep.errors import InputError, RunError
from data_prep.io import retries, storage
from data_prep.io.secrets import hidden, hidden_in
from pipeline import display, process
from pipeline.launch import capacity, ray_workers
from pipeline.recipe.files import flatten
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import choices, defaults, request
from pipeline.resolve.budget import Pace
from pipeline.resolve.run import ResolvedRun
from pipeline.run.folder import RunFolder
from pipeline.stages import run as stages

_NAME_CHARS, _DIGEST_CHARS = 80, 8
_SAFE_PASSES = 2
"""Up to so many, the held-out loss still falls at the end, and the last step is the best."""
_AT_NO_COST = (
    *("out", "seed", "data.seed", "train.lr", "train.warmup_steps", "train.weight_decay"),
    *(
        "train.decay",
        "train.final_lr_share",
        "train.muon_",
        "train.beta",
        "train.eps",
        "train.clip",
    ),
)
"""The keys that leave a step's time as it is, by how they start."""


@dataclass(eq=False)
class Trial:
    recipe: str
    words: list[str]
    """With the recipe, the words of the `lacuna run` that it is."""
    label: str
    out: str
    result: dict[str, Any] | None = None
    """What that command answers."""
    error: InputError | RunError | None = None
    """Why it was refused, or has failed."""
    work: float = 0
    """Roughly its FLOPs, once it is prepared."""

    def load(self) -> Recipe:
        return defaults.load(self.recipe, [*self.words, word("out", self.out)])

    @property
    def folder(self) -> RunFolder:
        return RunFolder.at(self.out)


def word(key: str, value: object) -> str:
    return f"{key}={json.dumps(value)}"


class Study:
    """Trials of one recipe, each in a folder of its own within `folder`."""

    def __init__(self, recipe: str, words: Sequence[str], name: str, muted: str = "") -> None:
        """A trial's warnings that hold the words `muted` do not reach the user."""
        self.recipe, self.words, self._muted = recipe, list(words), muted
        given = request.read(recipe, words)
        if "stages" in given:
            raise InputError(f"this recipe has stages, and `lacuna {name}` takes a single run's")
        if "resume" in given:
            raise InputError(f"resume changes one run, and `lacuna {name}` makes new ones")
        self.run = RunFolder.at(request.out_of(given))
        """The run that the words alone would make."""
        self.folder = storage.join(self.run.shown, name)
        for url in (self.run.shown, self.folder):
            if storage.kind(url) == "file":
                raise InputError(f"{url} is a file. Choose another out=.")
        self._names = storage.names(self.folder)
        self._with_shards: dict[object, RunFolder] = {}
        self._paces: dict[str, Pace] = {}
        self._told: set[str] = set()

    def load(self, words: Sequence[str] = ()) -> Recipe:
        """The recipe with further words, as a new run would have it."""
        return defaults.load(self.recipe, [*self.words, *words, word("out", self.folder)])

    def trial(self, shown: Mapping[str, str], words: Sequence[str] = ()) -> Trial:
        """The trial with these keys. The same keys give the same folder, however they were given.

        Those that are `shown` label it.
        """
        own = [*self.words, *(f"{key}={value}" for key, value in shown.items()), *words]
        given = dict(flatten(request.read(self.recipe, [*own, word("out", self.folder)])))
        # The workers may change on resuming, unless they are what is tried.
        keys = {k: v for k, v in given.items() if k in shown or not k.startswith("cluster.")}
        digest = cache_keys.key_of(hidden_in(keys | {"out": None}))[:_DIGEST_CHARS]
        label = " ".join(f"{key}={value}" for key, value in hidden_in(dict(shown)).items())
        slug = re.sub(r"[^\w.=,+-]+", "_", label.replace(" ", ","), flags=re.ASCII)
        known = (name for name in self._names if name.endswith(f"-{digest}"))
        name = next(known, f"{slug[:_NAME_CHARS] or 'trial'}-{digest}")
        return Trial(self.recipe, own, label or "The recipe", storage.join(self.folder, name))

    def prepare(self, trials: Sequence[Trial]) -> None:
        """Give each its shards. What a run of this study has made already is copied."""
        earlier = (storage.join(self.folder, name) for name in self._names)
        for run in [] if self._with_shards else map(RunFolder.at, [self.run.shown, *earlier]):
            self._remember(run)
        with ray_workers.Lane().taken():  # its workers time the steps, if the budget is a time
            for trial in trials:
                with self._attempt(trial), display.diverted(partial(self._note, trial)):
                    self._prepare(trial)

    def _prepare(self, trial: Trial) -> None:
        asked = trial.load()
        resolved = ResolvedRun(asked)
        if resolved.is_finished:
            trial.result = _checked(stages.run(resolved))
            return
        resolved.neighbours = list(self._with_shards.values())
        # Trials that are equally fast share one timing, or chance would give them other steps.
        speed = json.dumps({k: v for k, v in asked.flat().items() if not k.startswith(_AT_NO_COST)})
        resolved.pace = self._paces.get(speed, resolved.pace)
        stages.settle(resolved)
        if resolved.pace.for_steps:
            self._paces[speed] = resolved.pace
        self._remember(resolved.folder)
        recipe, manifest = resolved.recipe, resolved.folder.manifest
        tokens = sum(phase.tokens for phase in reached(recipe))
        trial.work = 6 * recipe.architecture(manifest.vocabulary).active_parameters * tokens
        if _needs_one_evaluation(recipe, manifest.splits["train"]["rows"]):
            trial.words.append(word("train.eval_every", recipe.train.steps))

    def _remember(self, run: RunFolder) -> None:
        if storage.kind(run.url) == "directory" and run.is_run and run.has_shards:
            phases = tuple(storage.names(run.phase_data))
            self._with_shards.setdefault((run.manifest.digest, phases), run)

    def train(self, trials: Sequence[Trial]) -> None:
        """Finish those that are prepared, the longest first and as many at once as have room."""
        left = deque(sorted((t for t in trials if t.work and not t.error), key=lambda t: -t.work))
        if not left:
            return
        recipes = {trial: trial.load() for trial in left}
        widest = max((each.cluster for each in recipes.values()), key=lambda each: each.workers)
        stored = (trial.folder for trial in left)
        fitting = min(
            capacity.runs_in_memory(run.recipe(), run.manifest.vocabulary) for run in stored
        )
        # Further lanes would take cores from the longest trial, and then wait for it.
        useful = round(sum(trial.work for trial in left) / left[0].work)
        with (
            ray_workers.lanes(widest, int(min(useful, fitting))) as lanes,
            display.bar("Trials") as update,
            ThreadPoolExecutor(len(lanes)) as threads,
        ):
            display.note(f"Training {len(left)} run(s) in {self.folder}, {len(lanes)} at a time.")
            progress = _Progress(left, update)
            working = [threads.submit(self._work, lane, left, progress) for lane in lanes]
            try:
                for ended in wait(working, return_when=FIRST_EXCEPTION).done:
                    ended.result()
            except BaseException:
                left.clear()
                process.stop_threads()
                raise

    def _work(self, lane: ray_workers.Lane, left: deque[Trial], progress: "_Progress") -> None:
        with lane.taken():
            while left:
                trial = left.popleft()
                update = partial(progress.update, trial)
                with self._attempt(trial), display.diverted(partial(self._note, trial), update):
                    trial.result = result = _checked(stages.run(ResolvedRun(trial.load())))
                    display.show(f"{trial.label}: held-out loss {result['valid_loss']:.4f}.")
                progress.finish(trial)

    @contextmanager
    def _attempt(self, trial: Trial) -> Iterator[None]:
        """Keep a trial's failure from ending the others."""
        try:
            yield
        except (InputError, RunError) as error:
            retries.go_on()
            trial.result, trial.error = None, error
            outcome = "was refused" if isinstance(error, InputError) else "has failed"
            display.show(f"{trial.label} {outcome}: {hidden(str(error))}")

    def _note(self, trial: Trial, text: str) -> None:
        """Of all that the trials say, pass on what the user must know, and only once."""
        if self._muted and self._muted in text:
            return
        if text.startswith("A loss spike"):
            display.show(f"{trial.label}: {text}")
        if text.startswith(("Warning", "Waiting", "Restarting")) and text not in self._told:
            self._told.add(text)
            display.show(text)


def _checked(result: dict[str, Any]) -> dict[str, Any]:
    if result["valid_loss"] is None or not math.isfinite(result["valid_loss"]):
        raise RunError("it has ended without a finite held-out loss")
    return result


def _needs_one_evaluation(recipe: Recipe, rows: int) -> bool:
    """Whether the last evaluation alone gives the result. Ten may cost more than the steps."""
    asks_more = (
        recipe.was_given("train.eval_every") or recipe.train.stop_at or recipe.train.patience
    )
    return not asks_more and choices.passes(recipe, rows) <= _SAFE_PASSES


class _Progress:
    """One bar for all trials."""

    def __init__(self, trials: Sequence[Trial], update: display.Update) -> None:
        self._done, self._update, self._finished = dict.fromkeys(trials, 0.0), update, 0

    def update(self, trial: Trial, done: int, total: int | None, remark: str) -> None:
        self._done[trial] = done / total if total else 0
        share = sum(t.work * own for t, own in self._done.items()) / sum(t.work for t in self._done)
        counted = f"{self._finished} of {len(self._done)} done"
        self._update(min(int(1000 * share), 999), 1000, f"{counted}; {trial.label}: {remark}")

    def finish(self, trial: Trial) -> None:
        self._done[trial] = 1
        self._finished += 1
        if self._finished == len(self._done):
            self._update(1000, 1000, "all done")
