"""A look at a run's examples."""

from collections.abc import Collection
from difflib import SequenceMatcher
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


def show(run: RunFolder, found: list[Example], console: Console) -> None:
    manifest, tokenizer = Manifest.load(run / "shards"), load_pipeline(run / "tokenizer")
    special = set(manifest.vocabulary.special)

    def line(name: str, ids: list[int], marked: Collection[int], style: str) -> None:
        text, stream = Text(), DecodeStream(skip_special_tokens=False)
        text.append(f"{name:9}", "bold")
        for place, token in enumerate(ids):
            colour = style if place in marked else "blue" if token in special else None
            text.append(_visible(stream.step(tokenizer, token) or ""), colour)
        console.print(text)

    for number, example in enumerate(found, 1):
        console.rule(f"Example {number}")
        original, given, target = example["original"], example["input"], example["target"]
        in_place = IGNORED in target
        lost, new = ({p for p, t in enumerate(target) if t != IGNORED},) * 2
        if not in_place:
            lost, new = _differences(original, given)
        line("original", original, lost, "bold green")
        if given != original[: len(given)]:
            line("input", given, new, "bold red")
        if target != original:
            shown = [token for token in target if token != IGNORED]
            line("target", shown, (), "")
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
