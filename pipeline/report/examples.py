"""The first examples that a run trains on, as ids and as text with the noise marked."""

import itertools
import json
import re
from collections.abc import Collection
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.text import Text
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from data_prep.io import ownership, storage
from data_prep.io.secrets import hidden
from data_prep.objectives.base import IGNORED
from data_prep.tasks.base import CHAT, TASKS, Head
from data_prep.tasks.chat import conversations_in
from data_prep.tokenizer.folder import SOURCE, load_pipeline
from pipeline.recipe.schema import Recipe
from pipeline.report import corpus_stats
from pipeline.run.folder import RunFolder
from training.data.order import Rows

Example = dict[str, list[int]]
Spans = list[tuple[str, str]]
"""Pieces of text, each with its kind."""

_STYLES = {"lost": "bold green", "new": "bold red", "special": "blue", "": ""}
VERSION = 1
_KEPT = 50
_FILE = ownership.File(lambda url: ownership.is_json_with(url, "version", "examples"))
NOT_NOISED = (
    "An example with only its original lacks its noise. That comes from the code in "
    "objective.noiser, which runs only when a run is prepared or trained."
)


def examples(run: RunFolder, count: int) -> list[Example]:
    """The first examples that training sees, each as its `original`, `input` and `target` ids.

    It runs no code that the run names. If that makes the noise, all but the examples that `keep`
    has stored have only their `original`.
    """
    recipe, manifest = run.recipe(), run.manifest
    if not _needs_users_code(recipe):
        return _noised_examples(run, recipe, count)
    kept: list[Example] = []
    if _FILE.recognises(run.noised_examples):
        stored = storage.read_json(run.noised_examples, newest=VERSION)
        kept = stored["examples"][:count] if stored["shards"] == manifest.digest else []
    rows = Rows(run.shards, manifest, None, recipe.seed)
    others = map(rows.train, range(len(kept), min(count, rows.per_pass)))
    return kept + [{"original": row["original"].tolist()} for row in others]


def keep(run: RunFolder) -> None:
    """Store the first examples if the user's code makes their noise, while that may be run."""
    recipe = run.recipe()
    if _needs_users_code(recipe):
        stored = {"version": VERSION, "shards": run.manifest.digest}
        found = _noised_examples(run, recipe, _KEPT)
        _FILE.write(run.noised_examples, json.dumps(stored | {"examples": found}))


def _needs_users_code(recipe: Recipe) -> bool:
    return bool(recipe.objective.online and recipe.noiser and not recipe.task.name)


def _noised_examples(run: RunFolder, recipe: Recipe, count: int) -> list[Example]:
    noise = None if recipe.task.name else recipe.objective
    rows = Rows(run.shards, run.manifest, noise, recipe.seed)
    first = map(rows.train, range(min(count, rows.per_pass)))
    if recipe.task.name == CHAT:
        conversations = itertools.chain.from_iterable(map(conversations_in, first))
        return [_of_conversation(*each) for each in itertools.islice(conversations, count)]
    found = []
    for row in first:
        given, target = noise.input_and_target(row) if noise else (row["original"], row["target"])
        arrays = {"original": row["original"], "input": given, "target": target}
        found.append({name: array.tolist() for name, array in arrays.items()})
    return found


def _of_conversation(ids: np.ndarray, is_target: np.ndarray) -> Example:
    """Its `target` is what `transformers` takes as labels."""
    target = np.where(is_target, ids.astype(int), IGNORED)
    return {"original": ids.tolist(), "input": ids.tolist(), "target": target.tolist()}


def marked(run: RunFolder, found: list[Example]) -> list[dict[str, Spans]]:
    """Each example's sequences as text, with what the noise took away and put in."""
    special = set(run.manifest.vocabulary.special)
    decoder = _Decoder(load_pipeline(run.tokenizer), special)
    arch = run.recipe().imported
    if not (arch and arch.head):
        return [_noised(example, decoder) for example in found]
    source_decoder, source = decoder, storage.join(run.tokenizer, SOURCE)
    if storage.exists(source):
        source_decoder = _Decoder(Tokenizer.from_buffer(storage.read(source)), special)
    return [_of_task(example, arch.head, source_decoder, decoder) for example in found]


class _Decoder(NamedTuple):
    tokenizer: Tokenizer
    special: set[int]

    def spans(self, ids: list[int], positions: Collection[int] = (), kind: str = "") -> Spans:
        """The ids as text, in which the tokens at these positions are of this kind."""
        stream = DecodeStream(skip_special_tokens=False)
        texts = [_visible(stream.step(self.tokenizer, token) or "") for token in ids]
        added = self.tokenizer.get_added_tokens_decoder()
        special = self.special | {token for token in added if added[token].special}
        spellings = list(filter(None, map(self.tokenizer.id_to_token, special)))
        pieces = []
        for is_special, group in itertools.groupby(range(len(ids)), lambda n: ids[n] in special):
            places = list(group)
            shown = [texts[place] for place in places]
            shown = shown if is_special else _escaped(shown, spellings)
            for place, text in zip(places, shown, strict=True):
                usual = "special" if ids[place] in self.special else ""
                pieces.append((text, kind if place in positions else usual))
        runs = itertools.groupby(pieces, lambda piece: piece[1])
        return [("".join(text for text, _ in run), own) for own, run in runs]


def _escaped(pieces: list[str], spellings: list[str]) -> list[str]:
    r"""Pieces of plain text, in which what spells a special token is written as `\<mask\>`."""
    pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    matches = re.finditer(pattern, "".join(pieces)) if pattern else ()
    ends = {end for match in matches for end in (match.start(), match.end() - 1)}
    places = itertools.count()
    return ["".join(f"\\{c}" if next(places) in ends else c for c in piece) for piece in pieces]


def _noised(example: Example, decoder: _Decoder) -> dict[str, Spans]:
    if "input" not in example:
        return {"original": decoder.spans(example["original"])}
    original, given, target = example["original"], example["input"], example["target"]
    if IGNORED in target:
        lost = new = {position for position, token in enumerate(target) if token != IGNORED}
    else:
        lost, new = _differences(original, given)
    lines = {"original": decoder.spans(original, lost, "lost")}
    if given != original[: len(given)]:
        lines["input"] = decoder.spans(given, new, "new")
    if target != original:
        lines["target"] = decoder.spans([token for token in target if token != IGNORED])
    return lines


def _of_task(example: Example, head: Head, source: _Decoder, decoder: _Decoder) -> dict[str, Spans]:
    task = TASKS[head.task]
    target = example["target"]
    answer = range(target[0], target[-1] + 1) if task.points_at_text else ()
    return {
        "input": source.spans(example["input"], answer, "lost"),
        "target": decoder.spans(target) if task.writes else [(_visible(_label(head, target)), "")],
    }


def _label(head: Head, target: list[int]) -> str:
    """A row's target in words. Shards hold a float as its bits."""
    if head.kind != "single":
        values = np.array(target, np.uint32).view(np.float32)
        pairs = zip(head.labels, values, strict=True)
        return ", ".join(f"{name} {value:g}" for name, value in pairs)
    return " ".join(head.labels[index] if head.labels else str(index) for index in target)


def show(run: RunFolder, found: list[Example]) -> None:
    """Print the examples, and then the corpus's counts."""
    manifest, console = run.manifest, Console(highlight=False)
    for number, lines in enumerate(marked(run, found), 1):
        console.rule(f"Example {number}")
        for name, spans in lines.items():
            styled = ((text, _STYLES[kind]) for text, kind in spans)
            console.print(Text.assemble((f"{name:9}", "bold"), *styled))
    console.rule("Corpus")
    if manifest.inputs:
        console.print(corpus_stats.table(manifest, run.recipe().data))
    for note in corpus_stats.notes(manifest, run):
        console.print(hidden(note), markup=False)
    files = sum(1 for _ in manifest.read_sources(run.shards))
    if files:
        console.print(f"{_counts(vars(manifest))} from {files:,} file(s)")
    for split, counts in manifest.splits.items():
        cut = f", {counts['cut']:,} cut to length" if "cut" in counts else ""
        if "targets" in counts:
            cut += f", {counts['left_out']:,} more left out, {counts['targets']:,} targets"
        console.print(f"{split}: {_counts(counts)}, {counts['rows']:,} sequences{cut}")
    console.print(f"{len(manifest.train)} copies in {len(manifest.shards)} shards")


def _differences(original: list[int], given: list[int]) -> tuple[set[int], set[int]]:
    """The positions of each sequence's tokens that the other lacks."""
    lost, new = set(range(len(original))), set(range(len(given)))
    for there, here, size in SequenceMatcher(None, original, given, False).get_matching_blocks():
        lost -= set(range(there, there + size))
        new -= set(range(here, here + size))
    return lost, new


def _counts(counts: dict[str, Any]) -> str:
    return f"{counts['documents']:,} documents, {counts['tokens']:,} tokens"


def _visible(text: str) -> str:
    """Escape control characters, which must not reach the terminal, and the backslash itself."""
    return "".join(c if c.isprintable() and c != "\\" else repr(c)[1:-1] for c in text)
