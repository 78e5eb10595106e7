"""Shows what a manifest says of the corpus: what was read, dropped and kept."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from data_prep.io import storage
from data_prep.shards.manifest import Manifest
from pipeline.run.folder import RunFolder

File = dict[str, Any]
"""An entry of a manifest's `sources`."""

_MAX_GROUPS = 6
_FORMATS = {"text": "plain text", "jsonl": "JSON Lines", "json": "JSON", "wet": "WET"}


def lines(entry: dict[str, Any]) -> Iterator[tuple[str, int | None, int]]:
    """What became of one entry of `data.input`: a label, documents and tokens."""
    reasons = {f"dropped: {name.replace('_', ' ')}": c for name, c in entry["dropped"].items()}
    for label, counts in {"read": entry["read"], **reasons, "kept": entry["kept"]}.items():
        yield label, counts["documents"], counts["tokens"]
    if "weight" in entry:
        label = f"in a pass, at weight {entry['weight']:g} ({entry['times']:.3g} times)"
        yield label, None, entry["mixed_tokens"]


def table(manifest: Manifest) -> Table:
    shown = Table(box=None, pad_edge=False)
    shown.add_column("Source", overflow="fold")
    shown.add_column("", no_wrap=True)
    for name in ("Documents", "Tokens"):
        shown.add_column(name, justify="right", no_wrap=True)
    for entry in manifest.inputs:
        source = entry["path"]
        for label, documents, tokens in lines(entry):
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
        counted = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in reasons.items())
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
