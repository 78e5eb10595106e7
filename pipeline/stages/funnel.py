"""`lacuna prepare --sample N`: what cleaning would drop, and why. Nothing is written."""

from typing import Any

from data_prep.cleaning import masked
from data_prep.corpus import like
from data_prep.corpus.dropped import Borderline
from data_prep.costs.model import Outcome, clean_sample, most_like
from data_prep.errors import InputError
from data_prep.io.secrets import hidden
from data_prep.readers.sources import expand, find_sources
from pipeline import display
from pipeline.recipe.schema import Recipe
from pipeline.report.corpus_stats import in_order, sides, worded
from pipeline.resolve.inputs import check_cleaning, decoder_of

_EXAMPLES = 2
_EXAMPLE_CHARS = 160


def of_sample(recipe: Recipe, count: int) -> dict[str, Any]:
    """The documents and characters that are `read`, `dropped` for each reason, and `kept`.

    If a model judges them, `borderline` has the documents nearest to its threshold.
    """
    data, out = recipe.data, recipe.out
    if recipe.task.name or data.prepared:
        raise InputError("--sample cleans the text of data.input, which this recipe does not read")
    check_cleaning(data)
    decoder = decoder_of(recipe)
    sources = find_sources(data, out, display.note, decoder)
    examples = like.examples(data, out, decoder) if data.like else []
    excluded = [f for p in data.exclude for f in expand(p, "data.exclude", None, out, display.note)]
    read, kept = _counts(), _counts()
    dropped: dict[str, dict[str, Any]] = {}
    borderline = Borderline()
    with display.bar("Cleaning") as update:
        outcomes = clean_sample(sources, excluded, data, count, decoder)
        for outcome in most_like(outcomes, examples, data.like_share) if examples else outcomes:
            for score in outcome.scores:
                text = masked(outcome.text, data)[:_EXAMPLE_CHARS]
                borderline.add({"place": hidden(outcome.place), "text": text} | score._asdict())
            _add(read, outcome, outcome.chars)
            if outcome.reason:
                _add(dropped.setdefault(outcome.reason, _counts()), outcome, outcome.chars)
            else:
                _add(kept, outcome, len(outcome.text))
            update(read["documents"], count, f"{read['documents']:,}/{count:,} documents")
    del read["examples"]
    funnel = {
        "read": read,
        "dropped": {r: dropped[r] for r in in_order(dropped, data)},
        "kept": kept,
    }
    return funnel | ({"borderline": near} if (near := borderline.entries()) else {})


def _counts() -> dict[str, Any]:
    return {"documents": 0, "chars": 0, "examples": []}


def _add(counts: dict[str, Any], outcome: Outcome, chars: int) -> None:
    counts["documents"] += 1
    counts["chars"] += chars
    if len(counts["examples"]) < _EXAMPLES:
        example = {"place": hidden(outcome.place), "text": outcome.text[:_EXAMPLE_CHARS]}
        counts["examples"].append(example)


def describe(funnel: dict[str, Any]) -> str:
    read = funnel["read"]
    steps = {f"dropped: {worded(reason)}": counts for reason, counts in funnel["dropped"].items()}
    steps["kept"] = funnel["kept"]
    lines = []
    shown = {label: counts["examples"] for label, counts in steps.items()}
    for label, examples in (shown | sides(funnel.get("borderline", []))).items():
        lines += [f"{label}:"] if examples else []
        for example in examples:  # quoted, since a page may hold a terminal's codes
            score = f", score {example['score']:.4g}" if "score" in example else ""
            lines += [f"  {example['place']!r}{score}", f"    {example['text']!r}"]
    rows = [["", "Documents", "", "Characters", ""]]
    for label, counts in {"read": read, **steps}.items():
        rows.append([label])
        for unit in ("documents", "chars"):
            rows[-1] += [f"{counts[unit]:,}", f"{counts[unit] / max(1, read[unit]):.1%}"]
    return "\n".join([*lines, "", display.columns(rows)])
