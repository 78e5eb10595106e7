"""A manifest's accounts, for the user to read."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from data_prep.io import storage
from data_prep.shards.manifest import Manifest
from pipeline.run.folder import RunFolder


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
        for number, (label, documents, tokens) in enumerate(lines(entry)):
            source = Text("" if number else entry["path"])
            shown.add_row(
                source, label, "" if documents is None else f"{documents:,}", f"{tokens:,}"
            )
    return shown


def notes(manifest: Manifest, run: RunFolder) -> Iterator[str]:
    """What was guessed, left out or dropped, none of which may pass in silence."""
    guessed: dict[str, list[str]] = {}
    for file in manifest.sources:
        guessed.setdefault(file.get("guessed", ""), []).append(file["url"])
    for encoding, (first, *more) in guessed.items():
        if encoding:
            others = f" and {len(more):,} more" if more else ""
            yield f"Read {first}{others} as {encoding}. If that is wrong, set data.encoding."
    if partly := [file for file in manifest.sources if "left_out" in file]:
        count, example = sum(file["left_out"][0] for file in partly), partly[0]["left_out"][1]
        yield f"Left out {count:,} member(s) without text, such as {example} in {partly[0]['url']}."
    reasons: Counter[str] = Counter()
    for entry in manifest.inputs:
        reasons.update({name: counts["documents"] for name, counts in entry["dropped"].items()})
        if entry.get("times", 0) > 4:
            yield f"For its weight, {entry['path']} is repeated {entry['times']:,.0f} times a pass."
    if reasons:
        counted = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in reasons.items())
        where = f" See {run.show(run.dropped)}."
        yield f"Dropped: {counted}.{where * storage.exists(run.dropped)}"
