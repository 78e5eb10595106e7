"""Shows what a manifest says of the corpus: what was read, dropped and kept."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from data_prep.cleaning import OTHER_LANGUAGE
from data_prep.corpus import dropped
from data_prep.corpus.stats import BAD
from data_prep.io import storage
from data_prep.rules import rule_of
from data_prep.settings import DataSettings
from data_prep.shards.manifest import Manifest
from pipeline.run.folder import RunFolder

File = dict[str, Any]
"""An entry of a manifest's `sources`."""

_MAX_GROUPS = 6
_FORMATS = {"text": "plain text", "jsonl": "JSON Lines", "json": "JSON", "wet": "WET"}
_FORMATS |= {"warc": "WARC, each page's main text", "html": "HTML, its main text"}
_AFTER_RULES = ("empty", "too_", "repetitive", "evaluation", "exact_", "near_", "mix")


def in_order(reasons: Iterable[str], data: DataSettings) -> list[str]:
    """The reasons for dropping, in the order in which a document meets them."""
    rules = [f"{rule_of(entry).label}:" for entry in data.filters]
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
    return {
        worded(reason): [entry for entry in found if entry["reason"] == reason][:most]
        for reason in in_order({entry["reason"] for entry in found}, data)
    }


def lines(entry: dict[str, Any], data: DataSettings) -> Iterator[tuple[str, int | None, int]]:
    """What became of one entry of `data.input`: a label, documents and tokens."""
    names = in_order(entry["dropped"], data)
    reasons = {f"dropped: {worded(name)}": entry["dropped"][name] for name in names}
    for label, counts in {"read": entry["read"], **reasons, "kept": entry["kept"]}.items():
        yield label, counts["documents"], counts["tokens"]
    if "weight" in entry:
        label = f"in a pass, at weight {entry['weight']:g} ({entry['times']:.3g} times)"
        yield label, None, entry["mixed_tokens"]


def table(manifest: Manifest, data: DataSettings) -> Table:
    shown = Table(box=None, pad_edge=False)
    shown.add_column("Source", overflow="fold")
    shown.add_column("", no_wrap=True)
    for name in ("Documents", "Tokens"):
        shown.add_column(name, justify="right", no_wrap=True)
    for entry in manifest.inputs:
        source = entry["path"]
        for label, documents, tokens in lines(entry, data):
            count = "" if documents is None else f"{documents:,}"
            shown.add_row(Text(source), label, count, f"{tokens:,}")
            source = ""
    return shown


def notes(manifest: Manifest, run: RunFolder) -> Iterator[str]:
    """What was understood of the corpus, and what was guessed, left out or dropped."""
    files = manifest.read_sources(run.shards)
    for how, group in list(_grouped(files, _how_read).items())[:_MAX_GROUPS]:
        documents = sum(file["read"]["documents"] for file in group)
        yield f"Read {documents:,} document(s) from {_named(group)}: {how}."
    for encoding, group in _grouped(files, lambda file: file.get("guessed")).items():
        yield f"Read {_named(group)} as {encoding}. If that is wrong, set data.encoding."
    empty = [file for file in files if "read" in file and not file["read"]["documents"]]
    if empty:
        yield f"There is no document in {_named(empty)}."
    partly = [file for file in files if "left_out" in file]
    if partly:
        count = sum(file["left_out"][0] for file in partly)
        example = f"{partly[0]['left_out'][1]} in {partly[0]['url']}"
        yield f"Left out {count:,} member(s) without documents, such as {example}."
    summed = [file for file in files if "totals" in file]
    if summed:
        count = sum(file["totals"] for file in summed)
        yield f"Left out {count:,} row(s) of totals in {_named(summed)}."
    reasons: Counter[str] = Counter()
    for entry in manifest.inputs:
        reasons.update({name: counts["documents"] for name, counts in entry["dropped"].items()})
        if entry.get("times", 0) > 4:
            yield f"For its weight, {entry['path']} is repeated {entry['times']:,.0f} times a pass."
    if reasons:
        counted = ", ".join(f"{n:,} {worded(name)}" for name, n in reasons.items())
        where = f" See {run.show(run.dropped)}." if storage.exists(run.dropped) else ""
        yield f"Dropped: {counted}.{where}"


def _how_read(file: File) -> str | None:
    """Such as `JSON Lines, field 'text', utf-8`. None if the manifest does not say."""
    if "format" not in file or "read" not in file:
        return None
    kind: str = file["format"]
    parts = [_FORMATS.get(kind, kind)]
    if file.get("separator"):
        parts.append(f"separator {file['separator']!r}")
    if "field" in file:
        parts.append(f"field {file['field']!r}")
    if "unit" in file:
        parts.append(f"one for each {file['unit']} (data.text_unit)")
    if "encoding" in file:
        parts.append(file["encoding"])
    return ", ".join(parts)


def _grouped(files: list[File], key: Callable[[File], str | None]) -> dict[str, list[File]]:
    """The files that have each key, the largest group first."""
    groups: dict[str, list[File]] = {}
    for file in files:
        name = key(file)
        if name:
            groups.setdefault(name, []).append(file)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _named(files: list[File]) -> str:
    others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    return files[0]["url"] + others
