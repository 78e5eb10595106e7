"""A look at a run's examples."""

from typing import Any

from rich.console import Console
from rich.text import Text

from data_prep.manifest import Manifest
from data_prep.tokenizer.folder import load_pipeline
from pipeline.run_folder import RunFolder
from training.order import Rows

Example = dict[str, list[int]]


def examples(run: RunFolder, count: int) -> list[Example]:
    """The first that training sees."""
    recipe = run.recipe()
    rows = Rows(run / "shards", Manifest.load(run / "shards"), recipe.seed)
    found = []
    for row in map(rows.train, range(min(count, rows.per_pass))):
        given, target = recipe.objective.input_and_target(row)
        arrays = {"original": row["original"], "input": given, "target": target}
        found.append({name: array.tolist() for name, array in arrays.items()})
    return found


def show(run: RunFolder, found: list[Example], console: Console) -> None:
    manifest, tokenizer = Manifest.load(run / "shards"), load_pipeline(run / "tokenizer")
    special = [str(tokenizer.id_to_token(index)) for index in manifest.vocabulary.special]
    for number, example in enumerate(found, 1):
        console.rule(f"Example {number}")
        for name, ids in example.items():
            if name == "target" and ids == example["original"]:
                continue
            text = Text(_visible(tokenizer.decode(ids, skip_special_tokens=False)))
            text.highlight_words(special, "bold red")
            console.print(Text(f"{name:9}", "bold") + text)
    console.rule("Corpus")
    console.print(f"{_counts(vars(manifest))} from {len(manifest.sources):,} file(s)")
    for split, counts in manifest.splits.items():
        console.print(f"{split}: {_counts(counts)}, {counts['rows']:,} sequences")
    console.print(f"{len(manifest.train)} copies in {len(manifest.shards)} shards")


def _counts(counts: dict[str, Any]) -> str:
    return f"{counts['documents']:,} documents, {counts['tokens']:,} tokens"


def _visible(text: str) -> str:
    """The corpus's control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
