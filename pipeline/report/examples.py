"""A look at a run's examples."""

from collections.abc import Collection
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from data_prep.io import storage
from data_prep.objectives.base import IGNORED
from data_prep.shards.manifest import Manifest
from data_prep.tasks.head import Head
from data_prep.tokenizer.folder import SOURCE, load_pipeline
from pipeline.report import corpus_stats
from pipeline.run.folder import RunFolder
from training.data.order import Rows

Example = dict[str, list[int]]
Spans = list[tuple[str, str]]
"""Pieces of text, each with its kind."""

_STYLES = {"lost": "bold green", "new": "bold red", "special": "blue", "": ""}


def examples(run: RunFolder, count: int) -> list[Example]:
    """The first that training sees."""
    recipe = run.recipe()
    manifest, noise = Manifest.load(run.shards), None if recipe.task.name else recipe.objective
    rows, found = Rows(run.shards, manifest, noise, recipe.seed), []
    for row in map(rows.train, range(min(count, rows.per_pass))):
        given, target = noise.input_and_target(row) if noise else (row["original"], row["target"])
        arrays = {"original": row["original"], "input": given, "target": target}
        found.append({name: array.tolist() for name, array in arrays.items()})
    return found


def marked(run: RunFolder, found: list[Example]) -> list[dict[str, Spans]]:
    """Each example's sequences as text, with what the noise took away and put in."""
    manifest, tokenizer = Manifest.load(run.shards), load_pipeline(run.tokenizer)
    special, source = set(manifest.vocabulary.special), storage.join(run.tokenizer, SOURCE)
    reader = Tokenizer.from_buffer(storage.read(source)) if storage.exists(source) else tokenizer

    def spans(
        ids: list[int], places: Collection[int], kind: str, by: Tokenizer = tokenizer
    ) -> Spans:
        stream = DecodeStream(skip_special_tokens=False)
        texts = (_visible(stream.step(by, token) or "") for token in ids)
        kinds = (kind if n in places else "special" * (t in special) for n, t in enumerate(ids))
        runs = groupby(zip(texts, kinds, strict=True), lambda pair: pair[1])
        return [("".join(text for text, _ in run), kind) for kind, run in runs]

    shown, head = [], recipe.imported.head if (recipe := run.recipe()).imported else None
    for example in found:
        original, given, target = example["original"], example["input"], example["target"]
        if head and not head.outputs:
            shown.append({"input": spans(given, (), "", reader), "target": spans(target, (), "")})
            continue
        if head:
            answer = range(target[0], target[-1] + 1) if head.task == "qa" else ()
            named = [(_visible(_named(head, target)), "")]
            shown.append({"input": spans(given, answer, "lost"), "target": named})
            continue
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


def _named(head: Head, target: list[int]) -> str:
    if head.kind != "single":
        values = np.array(target, np.uint32).view(np.float32)
        return ", ".join(
            f"{name} {value:g}" for name, value in zip(head.labels, values, strict=True)
        )
    return " ".join(head.labels[index] if head.labels else str(index) for index in target)


def show(run: RunFolder, found: list[Example], console: Console) -> None:
    manifest = Manifest.load(run.shards)
    for number, lines in enumerate(marked(run, found), 1):
        console.rule(f"Example {number}")
        for name, spans in lines.items():
            styled = ((text, _STYLES[kind]) for text, kind in spans)
            console.print(Text.assemble((f"{name:9}", "bold"), *styled))
    console.rule("Corpus")
    if manifest.inputs:
        console.print(corpus_stats.table(manifest))
    for note in corpus_stats.notes(manifest, run):
        console.print(note, markup=False)
    if manifest.sources:
        console.print(f"{_counts(vars(manifest))} from {len(manifest.sources):,} file(s)")
    for split, counts in manifest.splits.items():
        cut = f", {counts['cut']:,} cut to length" if "cut" in counts else ""
        console.print(f"{split}: {_counts(counts)}, {counts['rows']:,} sequences{cut}")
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
