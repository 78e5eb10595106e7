"""Seconds from the command to the first step, beside a bare Ray Train and DeepSpeed script.

Run it as `python -m benchmarks.start [--compile]`. The first pair has an empty kernel cache.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lacuna
from data_prep.io.run_paths import RunPaths
from pipeline.cli.sample import write_sample


def _seconds_until(mark: Path, command: list[str], environment: dict[str, str]) -> float:
    """Run a command, and return the seconds until it has written to the file `mark`."""
    quiet = subprocess.DEVNULL
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as process:
        while not (mark.exists() and mark.stat().st_size):
            if process.poll() is not None:
                raise SystemExit(f"this failed: {' '.join(command)}")
            time.sleep(0.05)
        return round(time.perf_counter() - began, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()
    compiled = str(arguments.compile).lower()
    command = [sys.executable, "-P", lacuna.__file__]
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        # With this file in its home, the bare script's Ray asks no cloud where it is.
        (work / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        own = {
            "HOME": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "TORCHINDUCTOR_CACHE_DIR": f"{work}/kernels",
        }
        environment = os.environ | own
        text = f"{work}/text.jsonl"
        write_sample(text)
        keys = [f"data.input={text}", "tokenizer.vocab_size=2000", f"train.compile={compiled}"]
        keys += ["train.steps=1", "train.batch_size=16"]
        subprocess.run([*command, "prepare", "gpt2-tiny", *keys, f"out={work}/data"], check=True)
        for pair in range(arguments.pairs):
            run = shutil.copytree(work / "data", work / f"run{pair}")
            mark = work / f"mark{pair}"
            metrics = Path(RunPaths.at(str(run)).metrics)
            ours = _seconds_until(metrics, [*command, "train", str(run)], environment)
            bare = [sys.executable, "-m", "benchmarks.bare", str(mark), compiled]
            theirs = _seconds_until(mark, bare, environment)
            figures = {"lacuna": ours, "bare": theirs, "ratio": round(ours / theirs, 2)}
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
