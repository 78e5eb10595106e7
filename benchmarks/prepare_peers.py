"""The other sides of the preparation benchmark. Each only tokenizes, and prints its seconds."""

import json
import multiprocessing
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import sentencepiece


def _model(tokenizer: str) -> Any:
    return sentencepiece.SentencePieceProcessor(f"{tokenizer}/tokenizer.model")


def _encoding_seconds(tokenizer: str, file: Path) -> float:
    texts = [json.loads(line)["text"] for line in file.read_bytes().splitlines()]
    model = _model(tokenizer)
    began = time.perf_counter()
    for text in texts:
        model.encode(text, return_type="numpy")
    return time.perf_counter() - began


def raw(corpus: str, tokenizer: str, out: str, processes: int) -> float:
    """Encoding alone, of texts in memory: one file for each process, scaled to all files."""
    files = sorted(Path(corpus).iterdir())
    with multiprocessing.Pool(processes) as pool:
        seconds = pool.map(partial(_encoding_seconds, tokenizer), files[:processes], 1)
    return sum(seconds) / len(seconds) * len(files) / processes


def datatrove(corpus: str, tokenizer: str, out: str, processes: int) -> float:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    began = time.perf_counter()
    writer = DocumentTokenizer(f"{out}/tokens", f"{tokenizer}/tokenizer.json", eos_token="</s>")
    tasks = len(os.listdir(corpus))
    LocalPipelineExecutor([JsonlReader(corpus), writer], tasks, processes, f"{out}/logs").run()
    return time.perf_counter() - began


def datasets(corpus: str, tokenizer: str, out: str, processes: int) -> float:
    """`datasets.map` with SentencePiece, which is faster there than `tokenizers`."""
    import datasets

    model = _model(tokenizer)
    began = time.perf_counter()

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        return {"ids": [model.encode(text, return_type="numpy") for text in batch["text"]]}

    files = sorted(map(str, Path(corpus).iterdir()))
    texts = datasets.Dataset.from_json(files, cache_dir=out, num_proc=processes)
    texts.map(encode, batched=True, num_proc=processes, remove_columns=["text"])
    return time.perf_counter() - began


if __name__ == "__main__":
    name, corpus, tokenizer, out, processes = sys.argv[1:]
    side = {"sentencepiece": raw, "datatrove": datatrove, "datasets": datasets}[name]
    print(side(corpus, tokenizer, out, int(processes)))
