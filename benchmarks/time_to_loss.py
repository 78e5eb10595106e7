"""From raw text to the held-out loss that a `datasets` and Trainer script reaches in ten minutes.

Run it as `python -m benchmarks.time_to_loss CORPUS WORK [KEY=VALUE…]`. The Trainer's three runs are
kept in the folder WORK, so that other keys can be tried against them.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lacuna
from benchmarks import held_out, trainer_script
from data_prep.io.run_paths import RunPaths
from pipeline.launch.capacity import ALLOCATOR

_RATES = (0.001, 0.003, 0.006)


def _loss(model: str, work: Path) -> float:
    return round(held_out.scores(model, work)["loss"], 3)


def _trainer(work: Path, like: str, lr: float, seconds: float) -> dict[str, float]:
    """Train and score the peer, which is given the tokenizer and Lacuna's allocator settings."""
    import torch

    from training.kernels.machine import has_bf16

    out = work / f"trainer-{lr}-{seconds:g}s"
    kept = out / "result.json"
    if not kept.exists():
        bf16 = has_bf16(torch.device("cpu"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            arguments = str(work / "train.jsonl"), like, str(out), lr, seconds, bf16
            result = pool.submit(trainer_script.train, *arguments).result()
        for file in Path(like).glob("tokenizer*"):
            (out / "model" / file.name).write_bytes(file.read_bytes())
        kept.write_text(json.dumps(result))
    return json.loads(kept.read_text()) | {"loss": _loss(str(out / "model"), work)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("work", type=Path)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rates", type=float, nargs="*", default=_RATES, help="the Trainer's")
    parser.add_argument("--seconds", type=float, default=600, help="for each of the Trainer's runs")
    arguments = parser.parse_args()
    work = arguments.work
    held_out.split(arguments.corpus, work)
    os.environ.update(ALLOCATOR)
    keys = dict(word.split("=", 1) for word in arguments.keys)
    out = work / "lacuna"
    shutil.rmtree(out, ignore_errors=True)
    began = time.perf_counter()
    lacuna.run("gpt2-tiny", keys | {"data.input": work / "train.jsonl", "out": out})
    seconds = time.perf_counter() - began
    model = RunPaths.at(str(out)).model
    ours = {"seconds": round(seconds), "loss": _loss(model, work)}
    theirs = [_trainer(work, model, lr, arguments.seconds) for lr in arguments.rates]
    best = min(theirs, key=lambda result: result["loss"])
    verdict = {"reached": ours["loss"] <= best["loss"], "time": round(seconds / best["seconds"], 2)}
    print(json.dumps({"lacuna": ours, "trainer": theirs} | verdict))


if __name__ == "__main__":
    main()
