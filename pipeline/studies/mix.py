"""`lacuna mix`: the sources' weights that are best for `data.valid`, from small runs.

The text is prepared once, with its sources apart, and each trial mixes them as it reads. A trial
with a tenth of the run's tokens reads a tenth of each source, so it repeats each as the run would.
"""

import math
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from data_prep.errors import InputError, RunError
from data_prep.io.secrets import hidden, hidden_in
from data_prep.settings import Weighted
from pipeline import display
from pipeline.launch import ray_workers
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import budget, choices
from pipeline.resolve.run import preview
from pipeline.studies import ladder, mixing_law
from pipeline.studies.mixing_law import Space, Weights
from pipeline.studies.trials import Study, Trial, word

_TRIALS_PER_SOURCE, _FEWEST_PER_SOURCE = 4, 3
_ALL, _LARGEST, _ENOUGH_FLOPS = 0.2, 0.1, 2e12
"""All trials take a fifth of the run's FLOPs. In a short run each takes more, up to a tenth."""
_ENOUGH_STEPS = 50
_WIDE, _NARROW = 1.2, 0.6
"""The spread of the first round's weights, and of the second's."""
_BEYOND_USUAL_PASSES = 3
"""One source among others may be repeated so many times as often as a whole corpus."""


def mix(
    recipe: str, words: Sequence[str], count: int | None = None, size: float | None = None
) -> dict[str, Any]:
    """Train `count` trials, each with the share `size` of the run's FLOPs."""
    study = Study(recipe, words, "mix", muted="has no effect")
    asked = study.load()
    _check(asked, count, size)
    with ray_workers.sharing_one_connection(asked.cluster):
        text, run = _prepared(study, asked)
        manifest = text.folder.manifest
        paths = [entry["path"] for entry in manifest.inputs] if asked.data.prepared else None
        paths, rows = paths or asked.data.paths, manifest.parts["train"]
        _check_sources(len(paths), count)
        if lacking := [name for name in rows if not rows[name]]:
            raise InputError(f"data.input: no text is left of {lacking[0]}. Remove it.")
        count, tokens = count or _TRIALS_PER_SOURCE * len(paths), _weighted_tokens(run)
        passes = tokens / run.data.seq_len / np.array(list(rows.values()))
        space = Space(passes, _BEYOND_USUAL_PASSES * choices.most_passes(run))
        small = _in_small(run, tokens, count, size)
        trials: dict[Weights, Trial] = {}

        def losses_of(mixtures: list[Weights]) -> dict[Weights, float]:
            new = [weights for weights in dict.fromkeys(mixtures) if weights not in trials]
            for weights in new:
                own = small.changed("data", input=_entries(paths, weights))
                trials[weights] = ladder.trial(study, asked, own, text.out)
                trials[weights].label = f"Weights {_listed(weights)}"
            study.prepare([trials[weights] for weights in new])
            study.train([trials[weights] for weights in new])
            return _losses(trials)

        weights = search(space, count, losses_of)

    entries = [entry.model_dump() for entry in _entries(paths, weights)]
    keys = [word("data.input", hidden_in(entries))]
    # The text's size may have set the run's length, and weights change the size of a pass.
    repeats = choices.passes(run, sum(rows.values())) > 1
    if repeats and not asked.was_given("train.steps", "train.tokens"):
        keys += [word("train.tokens", ladder.tokens(run))]
        keys += [word("train.batch_size", run.train.batch_size)]
    losses = _losses(trials)
    return {
        "weights": list(weights),
        "paths": hidden_in(paths),
        "natural": list(space.nearest(space.natural)),
        "passes": (passes * weights).tolist(),
        "tokens": tokens,
        "keys": keys,
        "prepared": text.out,
        "trials": [
            {"weights": list(each), "valid_loss": losses[each], "out": trials[each].folder.url}
            for each in sorted(losses, key=losses.__getitem__)
        ],
    }


def search(
    space: Space, count: int, losses_of: Callable[[list[Weights]], dict[Weights, float]]
) -> Weights:
    """Try weights all over, then around the best, and then the best itself.

    `losses_of` tries further mixtures, and gives the losses of all so far.
    """

    def fitted(losses: dict[Weights, float]) -> tuple[Weights, float]:
        return mixing_law.best(space, list(losses), list(losses.values()))

    first = math.ceil(0.6 * count)
    plain = [space.nearest(space.natural), space.nearest(np.ones(len(space.passes)))]
    best, _ = fitted(losses_of(plain + space.around(space.middle, _WIDE, first - len(plain))))
    centre = 0.85 * np.array(best) + 0.15 * space.middle  # so that no source is given up yet
    best, misfit = fitted(losses_of(space.around(centre, _NARROW, count - first - 1)))
    losses = losses_of([best])
    lowest = min(losses, key=losses.__getitem__)
    # The law evens out the trials' noise, so it holds unless its own trial is clearly behind.
    return best if losses.get(best, math.inf) <= losses[lowest] + 2 * misfit else lowest


def _check(asked: Recipe, count: int | None, size: float | None) -> None:
    if asked.task.name:
        raise InputError("a mix is of pretraining text. `lacuna sweep` tries a task's settings.")
    if not asked.data.valid:
        raise InputError("name the text that the model should be good at: data.valid=FILE")
    if size is not None and not 0 < size <= 1:
        raise InputError("--size is a trial's share of the run's FLOPs, above 0 and up to 1")
    if not asked.data.prepared:
        _check_sources(len(asked.data.paths), count)


def _check_sources(sources: int, count: int | None) -> None:
    if sources < 2:
        raise InputError("a mix needs two sources or more, as in data.input=[web/,books/]")
    if count is not None and count < (fewest := _FEWEST_PER_SOURCE * sources):
        raise InputError(
            f"--trials {count} is too few for {sources} sources. Give {fewest} or more."
        )


def _prepared(study: Study, asked: Recipe) -> tuple[Trial, Recipe]:
    """The run with its sources apart, which is never trained, and its recipe with all choices."""
    # One copy serves, since a trial reads the same rows of a source in each pass.
    keys = {"objective.online": True} if asked.objective.noisy else {"data.noised_copies": 1}
    words = [word(key, value) for key, value in keys.items()]
    mixes_later = any(phase.input or phase.weights for phase in asked.train.phases)
    words += [word("train.phases", None)] * mixes_later
    text = study.trial({"data.source_share": "1"}, words)
    text.label = "The text"
    display.note(f"Preparing the text in {text.out}.")
    study.prepare([text])
    if text.error:
        raise text.error
    run = preview(text.load())[0]
    run = run.changed("train", phases=asked.train.phases) if mixes_later else run
    return text, run.model_copy(update={"vocabulary": text.folder.manifest.vocabulary})


def _weighted_tokens(run: Recipe) -> int:
    return sum(phase.tokens for phase in reached(run) if phase.data.input == run.data.input)


def _in_small(run: Recipe, tokens: int, count: int, size: float | None) -> Recipe:
    """A trial's recipe. It has no phases, which would need shards of their own."""
    size = size or min(_LARGEST, max(_ALL / count, _ENOUGH_FLOPS / budget.flops(run)))
    small = ladder.rung(run.changed("train", phases=[]), size)
    own, steps = ladder.tokens(small), small.train.steps
    display.note(
        f"Each of {count} trials trains {small.architecture().parameters:,} parameters on {own:,} "
        f"tokens, with {100 * budget.flops(small) / budget.flops(run):.2g}% of the run's FLOPs."
    )
    if steps < _ENOUGH_STEPS:
        display.note(f"Warning: a trial has only {steps} steps, so the weights are rough.")
    return small.changed("data", source_share=min(1, own / tokens))


def _entries(paths: list[str], weights: Weights) -> list[Weighted]:
    return [Weighted(path=p, weight=w) for p, w in zip(paths, weights, strict=True)]


def _losses(trials: dict[Weights, Trial]) -> dict[Weights, float]:
    """Those of the trials that have finished. Raises unless most have."""
    losses = {weights: t.result["valid_loss"] for weights, t in trials.items() if t.result}
    if 2 * len(losses) <= len(trials):
        error = next(trial.error for trial in trials.values() if trial.error)
        kind = InputError if isinstance(error, InputError) else RunError
        raise kind(f"only {len(losses)} of {len(trials)} trials have finished: {error}")
    return losses


def _listed(weights: Sequence[float]) -> str:
    return ", ".join(f"{weight:g}" for weight in weights)


def describe(result: dict[str, Any]) -> str:
    """The weights as a table, and the keys to paste."""
    columns = zip(*(result[key] for key in ("paths", "natural", "weights", "passes")), strict=True)
    rows = [[path, f"{own:g}", f"{weight:g}", f"{n:.2f}"] for path, own, weight, n in columns]
    losses = {tuple(trial["weights"]): trial["valid_loss"] for trial in result["trials"]}
    lines = [
        display.columns([["Source", "Share of the text", "Weight", "Passes"], *rows]),
        f"The passes are those of a run of {result['tokens']:,} tokens.",
    ]
    found, natural = (losses.get(tuple(result[key])) for key in ("weights", "natural"))
    if found and natural:
        lines.append(f"A trial's held-out loss is {found:.3f}, and {natural:.3f} without weights.")
    reusing = shlex.quote(f"data.prepared={hidden(result['prepared'])}")
    lines += ["Give the run these keys:", f"  {shlex.join(result['keys'])}"]
    return "\n".join([*lines, f"With {reusing} too, it need not tokenize the text again."])
