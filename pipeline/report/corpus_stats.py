"""Shows what a manifest says of the corpus: what was read, dropped and kept."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from data_prep.cleaning import OTHER_LANGUAGE, masked
from data_prep.corpus import dropped
from data_prep.corpus.clean_tokens import BAD
from data_prep.io import storage
from data_prep.io.secrets import hidden_url
from data_prep.settings import DataSettings
from data_prep.shards.manifest import Manifest
from pipeline.run.folder import RunFolder

File = dict[str, Any]
"""An entry of a manifest's `sources`."""

_MAX_GROUPS = 6
_FORMATS = {"text": "plain text", "jsonl": "JSON Lines", "json": "JSON", "wet": "WET"}
_FORMATS |= {"warc": "WARC, each page's main text", "html": "HTML, its main text"}
_DETAILS = {"separator": "separator {!r}", "field": "field {!r}", "kind": "{}"}
_DETAILS |= {"unit": "one for each {} (data.text_unit)", "encoding": "{}"}
_AFTER_RULES = ("empty", "too_", "repetitive", "evaluation", "exact_", "near_", "not_like", "mix")


def in_order(reasons: Iterable[str], data: DataSettings) -> list[str]:
    """The reasons for dropping, in the order in which a document meets them."""
    rules = [f"{rule.prefix}:" for rule in data.rules]
    starts = [BAD, OTHER_LANGUAGE, *rules, *_AFTER_RULES, ""]
    return sorted(
        reasons, key=lambda reason: (list(map(reason.startswith, starts)).index(True), reason)
    )


def worded(reason: str) -> str:
    rule, _, why = reason.rpartition(":")
    return why.replace("_", " ") + (f" ({rule})" if rule else "")


def dropped_examples(run: RunFolder, data: DataSettings, most: int) -> dict[str, list[File]]:
    """Up to so many of the documents that were dropped for each reason."""
    url = storage.join(run.dropped, dropped.SAMPLE)
    found = list(map(json.loads, storage.read(url).splitlines())) if storage.exists(url) else []
    for entry in found:  # an earlier release has stored them as they were
        entry |= {key: masked(entry[key], data) for key in ("text", "url") if entry.get(key)}
        entry |= {key: hidden_url(entry[key]) for key in ("file", "url") if entry.get(key)}
    return {
        worded(reason): [entry for entry in found if entry["reason"] == reason][:most]
        for reason in in_order({entry["reason"] for entry in found}, data)
    }


def borderline(run: RunFolder) -> dict[str, list[File]]:
    url = storage.join(run.dropped, dropped.BORDERLINE)
    return sides(storage.read_json_lines(url) if storage.exists(url) else ())


def sides(scored: Iterable[File]) -> dict[str, list[File]]:
    """The borderline documents under a heading for each side of each threshold."""
    found = defaultdict(list)
    for entry in scored:
        outcome = "just passed" if entry["passes"] else "just failed"
        found[f"{outcome}: {entry['name']}, at a threshold of {entry['threshold']:.4g}"].append(
            entry
        )
    return dict(found)


def rows(manifest: Manifest, data: DataSettings) -> Iterator[tuple[str, str, int | None, int]]:
    """What became of each entry of `data.input`: its path once, a label, documents and tokens."""
    for entry in manifest.inputs:
        yield hidden_url(entry["path"]), "read", entry["read"]["documents"], entry["read"]["tokens"]
        for name in in_order(entry["dropped"], data):
            counts = entry["dropped"][name]
            yield "", f"dropped: {worded(name)}", counts["documents"], counts["tokens"]
        yield "", "kept", entry["kept"]["documents"], entry["kept"]["tokens"]
        if "weight" in entry:
            label = f"in a pass, at weight {entry['weight']:g} ({entry['times']:.3g} times)"
            yield "", label, None, entry["mixed_tokens"]


def table(manifest: Manifest, data: DataSettings) -> Table:
    counts = (Column(name, justify="right", no_wrap=True) for name in ("Documents", "Tokens"))
    columns = Column("Source", overflow="fold"), Column(no_wrap=True), *counts
    shown = Table(*columns, box=None, pad_edge=False)
    for source, label, *numbers in rows(manifest, data):
        shown.add_row(Text(source), label, *("" if n is None else f"{n:,}" for n in numbers))
    return shown


@dataclass
class _Group:
    """Files that have something in common."""

    files: int = 0
    total: int = 0
    first: File = field(default_factory=dict)

    def add(self, file: File, count: int = 0) -> None:
        self.first = self.first or file
        self.files += 1
        self.total += count

    def __str__(self) -> str:
        return self.first["url"] + (f" and {self.files - 1:,} more" if self.files > 1 else "")


def _notes_on_files(files: Iterable[File]) -> Iterator[str]:
    ways, guesses = defaultdict[str, _Group](_Group), defaultdict[str, _Group](_Group)
    empty, partly, summed = _Group(), _Group(), _Group()
    for file in files:
        if "format" in file and "read" in file:
            details = (
                form.format(file[key]) for key, form in _DETAILS.items() if file.get(key, "") != ""
            )
            how = ", ".join([_FORMATS.get(file["format"]) or file["format"], *details])
            ways[how].add(file, file["read"]["documents"])
        if file.get("guessed"):
            guesses[file["guessed"]].add(file)
        if "read" in file and not file["read"]["documents"]:
            empty.add(file)
        if "left_out" in file:
            partly.add(file, file["left_out"][0])
        if "totals" in file:
            summed.add(file, file["totals"])
    for how, group in _largest_first(ways)[:_MAX_GROUPS]:
        yield f"Read {group.total:,} document(s) from {group}: {how}."
    for encoding, group in _largest_first(guesses):
        yield f"Read {group} as {encoding}. If that is wrong, set data.encoding."
    if empty.files:
        yield f"There is no document in {empty}."
    if partly.files:
        example = f"{partly.first['left_out'][1]} in {partly.first['url']}"
        yield f"Left out {partly.total:,} member(s) without documents, such as {example}."
    if summed.files:
        yield f"Left out {summed.total:,} row(s) of totals in {summed}."


def _largest_first(groups: dict[str, _Group]) -> list[tuple[str, _Group]]:
    return sorted(groups.items(), key=lambda named: -named[1].files)


def notes(manifest: Manifest, run: RunFolder) -> Iterator[str]:
    """What was understood of the corpus, and what was guessed, left out or dropped."""
    yield from _notes_on_files(manifest.read_sources(run.shards))
    reasons: Counter[str] = Counter()
    for entry in manifest.inputs:
        reasons.update({name: counts["documents"] for name, counts in entry["dropped"].items()})
        if entry.get("times", 0) > 4:
            yield f"For its weight, {entry['path']} is repeated {entry['times']:,.0f} times a pass."
    if reasons:
        counted = ", ".join(
            f"{n:,} {worded(name)}" if n else f"passages of {worded(name)}"
            for name, n in reasons.items()
        )
        where = f" See {run.show(run.dropped)}." if storage.exists(run.dropped) else ""
        yield f"Dropped: {counted}.{where}"
