"""`lacuna sweep`: a recipe over several values of its keys and several seeds, ranked."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from data_prep.cleaning import FILTERING, edits_held_out
from data_prep.errors import InputError
from data_prep.io.secrets import hidden
from data_prep.settings import CLEANING, READING
from data_prep.tokenizer import folder as tokenizers
from pipeline import display
from pipeline.launch import ray_workers
from pipeline.recipe.files import flatten
from pipeline.recipe.schema import Recipe
from pipeline.resolve.run import preview
from pipeline.studies.trials import Study, Trial, word

Row = dict[str, Any]
"""One setting's result."""
Setting = dict[str, str]

_MOST_TRIALS = 10_000
_SIGNIFICANT = 0.05
_WHOLE_HOLDOUT = 10_000
"""The held-out rows on which trials are scored if each cuts the text into other rows."""
_FIXED = ("out", "cluster.address", "data.valid", "data.seed")
_OF_THE_HOLDOUT = ("holdout", "prepared", "train", "max_documents", *READING, *CLEANING)
_UNITS = {"valid_loss": "Held-out loss", "bits_per_byte": "Bits per byte"}


def sweep(recipe: str, words: Sequence[str], over: Sequence[str], seeds: int) -> list[Row]:
    """Run every combination of the values with each seed, and return their rows, best first."""
    values = _values(over, seeds)
    settings = [dict(zip(values, each, strict=True)) for each in product(*values.values())]
    study = Study(recipe, words, "sweep")
    recipes = _recipes(study, settings)
    common = _to_be_comparable(list(recipes.values()))
    first = next(iter(recipes.values()))
    usual_seed = study.load().data_seed if "seed" in values else first.data_seed

    def trial(setting: Setting, number: int) -> Trial:
        shown = setting | ({"seed": str(first.seed + number)} if number else {})
        has_other_seed = shown.get("seed", str(first.seed)) != str(usual_seed)
        return study.trial(shown, [*common, *[word("data.seed", usual_seed)] * has_other_seed])

    groups = [[trial(setting, number) for number in range(seeds)] for setting in settings]
    trials = [each for same_seed in zip(*groups, strict=True) for each in same_seed]
    widest = max((each.cluster for each in recipes.values()), key=lambda each: each.workers)
    with ray_workers.sharing_one_connection(widest):
        study.prepare(trials)
        study.train(trials)
    if not any(each.result for each in trials):
        raise next(each.error for each in trials if each.error)

    _warn_of_other_text([each for each in trials if each.result])
    by = _unit([each for each in trials if each.result])
    rows = [
        _row(_typed(setting, recipes.get(number)), groups[number], by)
        for number, setting in enumerate(settings)
    ]
    return ranked(rows)


def _values(over: Sequence[str], seeds: int) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for option in over:
        key, _, text = option.partition("=")
        own = [value.strip() for value in _split(text)]
        if not (key and all(own)):
            raise InputError(f"--over {option} should be KEY=A,B…, as in --over train.lr=0.01,0.02")
        if key in values or len(set(own)) < len(own):
            raise InputError(f"--over names {key}, or one of its values, twice")
        if key in _FIXED or key.startswith("resume."):
            raise InputError(f"--over cannot vary {key}: all trials share it")
        values[key] = own
    if "seed" in values and seeds > 1:
        raise InputError("--seeds varies the seed already. Leave out --over seed=…")
    count = seeds * math.prod(map(len, values.values()))
    if count > _MOST_TRIALS:
        raise InputError(f"that is {count:,} trials, and a sweep takes up to {_MOST_TRIALS:,}")
    return values


def _split(text: str) -> Iterator[str]:
    """The values between commas. Those within brackets or double quotes belong to a value."""
    start = depth = 0
    is_quoted = False
    for at, char in enumerate(text):
        is_quoted ^= char == '"' and text[at - 1 : at] != "\\"
        depth += 0 if is_quoted else (char in "[{") - (char in "]}")
        if char == "," and not (depth or is_quoted):
            yield text[start:at]
            start = at + 1
    yield text[start:]


def _recipes(study: Study, settings: list[Setting]) -> dict[int, Recipe]:
    """Each valid setting's recipe, by its number. Raises if none is valid."""
    recipes, errors = {}, []
    for number, setting in enumerate(settings):
        try:
            recipes[number] = study.load([f"{key}={value}" for key, value in setting.items()])
        except InputError as error:
            errors.append(error)
    if not recipes:
        raise errors[0]
    return recipes


def _to_be_comparable(recipes: list[Recipe]) -> list[str]:
    """The keys that score all trials on the same text. Raises if none can."""

    def text(recipe: Recipe) -> dict[str, Any]:
        keys = recipe.data.model_dump(include=set(_OF_THE_HOLDOUT) - FILTERING)
        editing = [rule for rule in recipe.data.rules if edits_held_out(rule)]
        return keys | {"input": recipe.data.paths, "filters": [r.model_dump() for r in editing]}

    first = recipes[0]
    if not (first.data.valid or all(each.data.holdout for each in recipes)):
        raise InputError("trials are ranked on held-out text. Give data.valid or data.holdout.")
    for recipe in () if first.data.valid else recipes:
        if differing := [key for key, value in text(recipe).items() if value != text(first)[key]]:
            raise InputError(
                f"each value of data.{differing[0]} would hold out another text, so the losses "
                "could not be compared. Name one held-out text for all trials in data.valid."
            )
    cuts = []
    for recipe in recipes:
        with suppress(InputError):  # its trial will say why
            own = preview(recipe)[0]
            # A new tokenizer is trained on the text as it is weighted and filtered.
            is_trained = not (own.tokenizer.path or own.data.prepared)
            sample = is_trained and own.data.model_dump(include={"input", *CLEANING})
            cuts.append((own.tokenizer, sample, own.data.seq_len, own.objective.for_scoring()))
    if all(cut == cuts[0] for cut in cuts) or first.was_given("train.eval_examples"):
        return []
    return [word("train.eval_examples", _WHOLE_HOLDOUT)]


def _warn_of_other_text(trials: list[Trial]) -> None:
    """The end of a text, which a corpus of few documents holds out, has passed the filters."""
    filters = [trial.folder.recipe().data.model_dump(include=set(FILTERING)) for trial in trials]
    has_tail = any(trial.folder.manifest.holdout == "tail" for trial in trials)
    if has_tail and any(each != filters[0] for each in filters):
        display.note(
            "Warning: the corpus has so few documents that each filter holds out another text. "
            "Name one for all trials in data.valid."
        )


def _unit(trials: list[Trial]) -> str:
    """The field of a run's result by which these can be compared."""
    folders = [trial.folder for trial in trials]
    recipes = [folder.recipe() for folder in folders]

    def differ(values: list[Any]) -> bool:
        return any(value != values[0] for value in values)

    pipelines = [tokenizers.checksum(folder.tokenizer) for folder in folders]
    causes = {
        "tokenizers": differ(pipelines),
        "objectives": differ([each.objective.for_scoring() for each in recipes]),
        "teachers": differ([each.teacher and (each.teacher, each.distill) for each in recipes]),
    }
    cause = next(filter(causes.get, causes), None)
    if not cause or (recipes[0].task.name and cause != "teachers"):
        return "valid_loss"
    if all("bits_per_byte" in (trial.result or {}) for trial in trials):
        display.note(f"The trials' {cause} differ, so they are ranked by bits per byte.")
        return "bits_per_byte"
    display.note(
        f"Warning: the trials' {cause} differ, so a lower loss need not mean a better model. "
        "Compare them with `lacuna eval`."
    )
    return "valid_loss"


def _typed(setting: Setting, recipe: Recipe | None) -> dict[str, Any]:
    """The values as the recipe has read them: a number as a number."""
    read = dict(flatten(recipe.model_dump(mode="json"))) if recipe else {}
    return {key: read.get(key, text) for key, text in setting.items()}


def _row(keys: dict[str, Any], trials: list[Trial], by: str) -> Row:
    results = [trial.result for trial in trials if trial.result]
    row: Row = {"keys": keys}
    for name in _UNITS:
        found = [result[name] for result in results if result.get(name) is not None]
        if found or name == "valid_loss":
            row[name] = statistics.fmean(found) if found else None
            error = statistics.stdev(found) / len(found) ** 0.5 if len(found) > 1 else None
            row["stderr" if name == "valid_loss" else f"{name}_stderr"] = error
    error = next((hidden(str(trial.error)) for trial in trials if trial.error), None)
    values, runs = [result[by] for result in results], [result["out"] for result in results]
    return row | {"ranked_by": by, "values": values, "runs": runs, "error": error}


def ranked(rows: list[Row]) -> list[Row]:
    """Best first, each with whether it differs from the best by noise alone.

    A setting that has failed with some seed comes after all that never have.
    """
    rows = sorted(rows, key=lambda r: (bool(r["error"]), r.get(r["ranked_by"]) or math.inf))
    return [
        row | {"is_noise": _is_noise(rows[0]["values"], row["values"]) if number else None}
        for number, row in enumerate(rows)
    ]


def _is_noise(best: list[float], other: list[float]) -> bool | None:
    """Student's t-test. None if there are too few seeds to tell."""
    if min(len(best), len(other)) < 2:
        return None
    if len(set(best)) == len(set(other)) == 1:
        return best[0] == other[0]
    from scipy.stats import ttest_ind

    return bool(ttest_ind(best, other).pvalue >= _SIGNIFICANT)


def describe(rows: list[Row]) -> str:
    """The rows as a table, and what follows from them."""
    best, by = rows[0], rows[0]["ranked_by"]
    table = [[*best["keys"], _UNITS[by], "Behind", ""]]
    for row in rows:
        mean, error = row.get(by), row.get("stderr" if by == "valid_loss" else f"{by}_stderr")
        shown = (
            "-" if mean is None else f"{mean:.4f}" + f" ± {error or 0:.4f}" * (error is not None)
        )
        behind = "" if mean is None or row is best else f"{mean - best[by]:+.4f}"
        remark = "only noise" if row["is_noise"] else ""
        if row["error"]:
            remark = f"{'a seed has failed' if row['values'] else 'failed'}: {row['error']}"
        table.append(
            [*(hidden(str(value)) for value in row["keys"].values()), shown, behind, remark]
        )
    lines = [display.columns(table)]
    others = [row["is_noise"] for row in rows[1:] if row["values"]]
    if any(others):
        lines.append(
            f"The best differs from {sum(map(bool, others))} other setting(s) by no more than "
            "noise. More --seeds may tell them apart."
        )
    elif None in others:
        lines.append("One seed cannot tell a difference from noise. Add --seeds 3.")
    elif others:
        lines.append("The best is ahead of all others by more than noise.")
    return "\n".join([*lines, f"The best run is {hidden(best['runs'][0])}."])
