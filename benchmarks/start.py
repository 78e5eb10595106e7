"""Seconds from the command to the first step, beside a bare Ray Train and DeepSpeed script.

Run it as `python -m benchmarks.start [--compile]`. The first pair has an empty kernel cache. With
`--finetune MODEL`, it times `lacuna finetune classify` beside a Trainer script. With
`--beside CLONE`, it times all of a short run but its steps, here and in another copy of Lacuna.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import lacuna
from data_prep.io.run_paths import RunPaths
from pipeline.cli.inspection import write_sample
from training.trackers.metrics import read_metrics

_LACUNA = [sys.executable, "-P", lacuna.__file__]
_EXAMPLES = 2000
_SHORT_STEPS = 20
_Pair = Callable[[Path], tuple[float, float]]
"""Given a new folder, it measures Lacuna's seconds and then the peer's."""


def _seconds_until(mark: Path, command: list[str]) -> float:
    """Run a command, and return the seconds until it has written to the file `mark`."""
    quiet = subprocess.DEVNULL
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        while not (mark.exists() and mark.stat().st_size):
            if process.poll() is not None:
                raise SystemExit(f"this failed: {' '.join(command)}")
            time.sleep(0.05)
        return time.perf_counter() - began


def _first_steps(folder: Path, command: list[str], peer: list[str]) -> tuple[float, float]:
    """The seconds until the run `folder/run` has taken a step, and until `folder/mark` is there."""
    metrics = Path(RunPaths.at(f"{folder}/run").metrics)
    return _seconds_until(metrics, command), _seconds_until(folder / "mark", peer)


def _prepare(program: list[str], out: Path, steps: int, *keys: str) -> None:
    words = [f"data.input={out.parent}/text.jsonl", "tokenizer.vocab_size=2000", *keys]
    words += [f"train.steps={steps}", f"train.eval_every={steps}", "train.batch_size=16"]
    subprocess.run([*program, "prepare", "gpt2-tiny", *words, f"out={out}"], check=True)


def _pretraining(work: Path, compiled: str) -> _Pair:
    _prepare(_LACUNA, work / "data", 1, f"train.compile={compiled}")

    def pair(folder: Path) -> tuple[float, float]:
        run = shutil.copytree(work / "data", folder / "run")
        bare = [sys.executable, "-m", "benchmarks.bare", f"{folder}/mark", compiled]
        return _first_steps(folder, [*_LACUNA, "train", str(run)], bare)

    return pair


def _short_runs(work: Path, clone: str) -> _Pair:
    programs = {"ours": _LACUNA, "theirs": [sys.executable, "-P", f"{clone}/lacuna.py"]}
    for name, program in programs.items():
        _prepare(program, work / name, _SHORT_STEPS)

    def outside_steps(name: str, folder: Path) -> float:
        run = str(shutil.copytree(work / name, folder / name))
        began = time.perf_counter()
        subprocess.run([*programs[name], "train", run], check=True, capture_output=True)
        seconds = time.perf_counter() - began
        return seconds - sum(step["step_s"] for step in read_metrics(RunPaths.at(run).metrics))

    return lambda folder: (outside_steps("ours", folder), outside_steps("theirs", folder))


def _finetuning(work: Path, model: str) -> _Pair:
    words = (work / "text.jsonl").read_text().split()
    examples = ({"text": " ".join(words[n : n + 20]), "label": n % 2} for n in range(_EXAMPLES))
    file = work / "examples.jsonl"
    file.write_text("".join(json.dumps(example) + "\n" for example in examples))
    keys = [f"model.init={model}", f"data.train={file}", "train.batch_size=16", "train.stop_at=3"]

    def pair(folder: Path) -> tuple[float, float]:
        command = [*_LACUNA, "finetune", "classify", *keys, f"out={folder}/run"]
        script = [sys.executable, "-m", "benchmarks.bare_finetune"]
        return _first_steps(folder, command, [*script, model, str(file), f"{folder}/mark"])

    return pair


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--finetune", metavar="MODEL", help="a transformers folder or a hub name")
    parser.add_argument("--beside", metavar="CLONE", help="the folder of another version")
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        # With this file in its home, the bare script's Ray asks no cloud where it is.
        (work / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.setdefault("HF_HOME", f"{Path.home()}/.cache/huggingface")
        os.environ.update(
            HOME=folder, RAY_USAGE_STATS_ENABLED="0", TORCHINDUCTOR_CACHE_DIR=f"{work}/kernels"
        )
        write_sample(f"{work}/text.jsonl")
        if arguments.finetune:
            pair = _finetuning(work, arguments.finetune)
        elif arguments.beside:
            pair = _short_runs(work, arguments.beside)
        else:
            pair = _pretraining(work, str(arguments.compile).lower())
        for _ in range(arguments.pairs):
            ours, theirs = pair(Path(tempfile.mkdtemp(dir=work)))
            figures = {"lacuna": round(ours, 1), "peer": round(theirs, 1)}
            print(json.dumps(figures | {"ratio": round(ours / theirs, 2)}), flush=True)


if __name__ == "__main__":
    main()
