"""How well and how fast `data.like` finds the paragraphs of one kind among others.

Run it as `python -m benchmarks.like EXAMPLES WANTED OTHERS [--examples 500]`. Each names some text,
whose lines count as paragraphs. The examples are drawn from the first, and its other paragraphs
are wanted too. As many paragraphs are kept as are wanted.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from data_prep.io.run_paths import RunPaths
from data_prep.job import PrepJob
from data_prep.objectives.autoregressive import NextToken
from data_prep.readers.sources import find_sources
from data_prep.settings import DataSettings
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.train import train_up_to


def _paragraphs(path: str) -> list[str]:
    data = DataSettings.model_validate({"input": path})
    texts = (text for part in find_sources(data, "out", print) for text in part.documents(data))
    return [line for text in texts for line in text.split("\n") if line.strip()]


def _write(path: Path, texts: list[str]) -> str:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def _prepare(folder: Path, draft: tokenizers.Draft, keys: dict[str, Any]) -> tuple[float, Any]:
    """The seconds on one core up to the clean tokens, and the manifest."""
    run, data = RunPaths.at(str(folder)), DataSettings.model_validate(keys | {"holdout": 0})
    tokenizers.save(draft, NextToken(), run.tokenizer, "benchmark")
    job = PrepJob(find_sources(data, run.url, print), data, NextToken(), 0, run)
    began = seconds = time.process_time()
    for step in job.begin():
        seconds = time.process_time() - began if step.name == "select" else seconds
        for item in step.items():
            step.do(item)
    return seconds, job.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("first", "wanted", "others"):
        parser.add_argument(name)
    parser.add_argument("--examples", type=int, default=500)
    arguments = parser.parse_args()
    first, wanted, others = map(_paragraphs, (arguments.first, arguments.wanted, arguments.others))
    random.Random(0).shuffle(first)
    examples, wanted = first[: arguments.examples], wanted + first[arguments.examples :]
    draft = train_up_to(examples, 1000)
    with tempfile.TemporaryDirectory() as name:
        folder, share = Path(name), len(wanted) / (len(wanted) + len(others))
        keys = {"input": [_write(folder / "a.jsonl", wanted), _write(folder / "b.jsonl", others)]}
        like = {"like": _write(folder / "like.jsonl", examples), "like_share": share}
        plain, _ = _prepare(folder / "plain", draft, keys)
        seconds, manifest = _prepare(folder / "like", draft, keys | like)
    megabytes = sum(len(text.encode()) for text in wanted + others) / 1e6
    figures = {
        "paragraphs": len(wanted) + len(others),
        "wanted": len(wanted),
        "kept": manifest.documents,
        "precision": round(manifest.inputs[0]["kept"]["documents"] / manifest.documents, 3),
        "mb_per_s": round(megabytes / (seconds - plain), 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
