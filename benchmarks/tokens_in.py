"""How much sooner a corpus is prepared from its ids than from its text.

Run it as `python -m benchmarks.tokens_in CORPUS TOKENIZER [--mb 20]`. The corpus is repeated up to
that size. Each side prepares `gpt2-small` in this process, on one core and without Beam's start.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.prepare import write_corpus
from data_prep.io.run_paths import RunPaths
from data_prep.job import PrepJob
from data_prep.objectives.autoregressive import NextToken
from data_prep.readers.sources import find_sources
from data_prep.settings import DataSettings
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.decoder import Decoder
from data_prep.tokenizer.encoder import load_encoder

_FORMS = ("text", "bin", "parquet", "jsonl")


def _write_ids(folder: Path, tokenizer: str) -> None:
    encoder, end = load_encoder(tokenizer), tokenizers.vocabulary(tokenizer).eos
    for file in sorted((folder / "text").iterdir()):
        texts = [json.loads(line)["text"] for line in file.read_text().split("\n") if line]
        ids, lengths, _ = encoder.encode_many(texts)
        rows = [row.tolist() for row in np.split(ids, lengths.cumsum())[:-1]]
        path = {form: folder / form / f"{file.stem}.{form}" for form in _FORMS}
        np.insert(ids, lengths.cumsum(), end).astype("<u2").tofile(path["bin"])
        pyarrow.parquet.write_table(pyarrow.table({"input_ids": rows}), path["parquet"])
        path["jsonl"].write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def _prepare(folder: Path, form: str) -> tuple[float, float, list[str]]:
    """The seconds up to the clean tokens and up to the shards, and the shards' checksums."""
    run = RunPaths.at(str(folder / "out"))
    tokenizers.FOLDER.copy(str(folder / "tokenizer"), run.tokenizer)
    keys = {"input": str(folder / form), "format": "auto" if form == "text" else "tokens"}
    data = DataSettings.model_validate(keys | {"seq_len": 1024})
    began = cleaned = time.process_time()
    decoder = None if form == "text" else Decoder.load(run.tokenizer)
    job = PrepJob(find_sources(data, run.url, print, decoder), data, NextToken(), 0, run)
    for step in job.begin():
        for item in step.items():
            step.do(item)
        cleaned = time.process_time() if step.name == "tokenize" else cleaned
    shards = job.finish().shards
    seconds = time.process_time() - began
    shutil.rmtree(run.url)
    return cleaned - began, seconds, [shard.sha256 for shard in shards]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("tokenizer", help="of at most 65,536 pieces")
    parser.add_argument("--mb", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), f"{name}/tokenizer"
        for form in _FORMS:
            (folder / form).mkdir()
        megabytes = write_corpus(arguments.corpus, folder / "text", arguments.mb) / 1e6
        tokenizers.save(tokenizers.from_path(arguments.tokenizer), NextToken(), tokenizer, "given")
        _write_ids(folder, tokenizer)
        found = {form: _prepare(folder, form) for form in _FORMS}
    for form, (cleaning, seconds, shards) in found.items():
        figures = {
            "mb_per_s": round(megabytes / seconds, 1),
            "speed_to_tokens": round(found["text"][0] / cleaning, 1),
            "speed_to_shards": round(found["text"][1] / seconds, 1),
            "same_shards": shards == found["text"][2],
        }
        print(json.dumps({"form": form} | figures))


if __name__ == "__main__":
    main()
