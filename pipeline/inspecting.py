"""A look at a run's examples."""

from collections.abc import Collection
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.text import Text
from tokenizers.decoders import DecodeStream

from data_prep.manifest import Manifest
from data_prep.noise.base import IGNORED
from data_prep.tokenizer.folder import load_pipeline
from pipeline import accounting
from pipeline.run_folder import RunFolder
from training.order import Rows

Example = dict[str, list[int]]
Spans = list[tuple[str, str]]
"""Pieces of text, each with its kind."""

_STYLES = {"lost": "bold green", "new": "bold red", "special": "blue", "": ""}


def examples(run: RunFolder, count: int) -> list[Example]:
    """The first that training sees."""
    recipe = run.recipe()
    rows = Rows(run / "shards", Manifest.load(run / "shards"), recipe.objective, recipe.seed)
    found = []
    for row in map(rows.train, range(min(count, rows.per_pass))):
        given, target = recipe.objective.input_and_target(row)
        arrays = {"original": row["original"], "input": given, "target": target}
        found.append({name: array.tolist() for name, array in arrays.items()})
    return found


def marked(run: RunFolder, found: list[Example]) -> list[dict[str, Spans]]:
    """Each example's sequences as text, with what the noise took away and put in."""
    manifest, tokenizer = Manifest.load(run / "shards"), load_pipeline(run / "tokenizer")
    special = set(manifest.vocabulary.special)

    def spans(ids: list[int], places: Collection[int], kind: str) -> Spans:
        stream = DecodeStream(skip_special_tokens=False)
        texts = (_visible(stream.step(tokenizer, token) or "") for token in ids)
        kinds = (kind if n in places else "special" * (t in special) for n, t in enumerate(ids))
        runs = groupby(zip(texts, kinds, strict=True), lambda pair: pair[1])
        return [("".join(text for text, _ in run), kind) for kind, run in runs]

    shown = []
    for example in found:
        original, given, target = example["original"], example["input"], example["target"]
        lost, new = ({p for p, t in enumerate(target) if t != IGNORED},) * 2
        if IGNORED not in target:
            lost, new = _differences(original, given)
        lines = {"original": spans(original, lost, "lost")}
        if given != original[: len(given)]:
            lines["input"] = spans(given, new, "new")
        if target != original:
            lines["target"] = spans([token for token in target if token != IGNORED], (), "")
        shown.append(lines)
    return shown


def show(run: RunFolder, found: list[Example], console: Console) -> None:
    manifest = Manifest.load(run / "shards")
    for number, lines in enumerate(marked(run, found), 1):
        console.rule(f"Example {number}")
        for name, spans in lines.items():
            styled = ((text, _STYLES[kind]) for text, kind in spans)
            console.print(Text.assemble((f"{name:9}", "bold"), *styled))
    console.rule("Corpus")
    if manifest.inputs:
        console.print(accounting.table(manifest))
    for note in accounting.notes(manifest, run):
        console.print(note, markup=False)
    console.print(f"{_counts(vars(manifest))} from {len(manifest.sources):,} file(s)")
    for split, counts in manifest.splits.items():
        console.print(f"{split}: {_counts(counts)}, {counts['rows']:,} sequences")
    console.print(f"{len(manifest.train)} copies in {len(manifest.shards)} shards")


def _differences(original: list[int], given: list[int]) -> tuple[set[int], set[int]]:
    """The places of each that the other lacks."""
    lost, new = set(range(len(original))), set(range(len(given)))
    for there, here, size in SequenceMatcher(None, original, given, False).get_matching_blocks():
        lost -= set(range(there, there + size))
        new -= set(range(here, here + size))
    return lost, new


def _counts(counts: dict[str, Any]) -> str:
    return f"{counts['documents']:,} documents, {counts['tokens']:,} tokens"


def _visible(text: str) -> str:
    """The corpus's control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
