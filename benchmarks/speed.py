"""Tokens a second and peak memory, beside the `transformers` Trainer.

Both sides stay alive and take steps in turn, so that a busy machine slows them alike.
Run it as `python -m benchmarks.speed [CASE…] [KEY=VALUE…]`.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import sides
from pipeline.capacity import ALLOCATOR
from pipeline.recipe import Recipe, load
from pipeline.synthetic import write_synthetic_shards
from training.families import FAMILIES

_SMALL = [
    *("model.layers=4", "model.hidden=256", "model.heads=4", "tokenizer.vocab_size=50000"),
    *("data.seq_len=128", "train.batch_size=16"),
]
CASES = {
    **{name: [f"{name}-tiny", *_SMALL, "train.optimizer=adamw"] for name in FAMILIES},
    # The Trainer carries no memory from one segment to the next.
    "xlnet": ["xlnet-tiny", *_SMALL, "objective.segments=1"],
    "gpt2-small": ["gpt2-small", "train.batch_size=2"],
    "bert-base": ["bert-base", "train.batch_size=4"],
    "bart-base": ["bart-base", "train.batch_size=4"],
}
_WARM_UP = 2
_Report = dict[str, Any]


def _start(side: Callable[[Recipe, Connection], None], recipe: Recipe) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=side, args=(recipe, theirs)).start()
    theirs.close()
    ours.recv()  # its first step
    return ours


def _step(side: Connection) -> _Report:
    side.send(True)
    return side.recv()


def measure(recipe: Recipe, steps: int) -> _Report:
    write_synthetic_shards(recipe, f"{recipe.out}/shards")
    ours, peer = _start(sides.lacuna, recipe), _start(sides.transformers, recipe)
    pairs = [(_step(ours), _step(peer)) for _ in range(_WARM_UP + steps)][_WARM_UP:]
    peer.send(False)
    # Taking turns gives the loader time that it does not have in a run, so these go unbroken.
    unbroken = [_step(ours)["record"] for _ in range(steps)]
    ours.send(False)

    ratios = sorted(theirs["seconds"] / mine["seconds"] for mine, theirs in pairs)
    tokens = recipe.train.batch_size * recipe.data.seq_len
    report: _Report = {"precision": recipe.train.precision}
    for name, turns in zip(("lacuna", "trainer"), zip(*pairs, strict=True), strict=True):
        seconds = statistics.median(turn["seconds"] for turn in turns)
        report[name] = {"tokens_per_s": round(tokens / seconds), "peak_mb": turns[-1]["peak"] >> 20}
    waited = sum(r["data_wait_s"] for r in unbroken) / sum(r["step_s"] for r in unbroken)
    return report | {
        "speed_ratio": round(statistics.median(ratios), 2),
        "quartiles": [round(ratio, 2) for ratio in statistics.quantiles(ratios)[::2]],
        "memory_ratio": round(report["lacuna"]["peak_mb"] / report["trainer"]["peak_mb"], 2),
        "data_wait_percent": round(100 * waited, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"KEY=VALUE, or some of {', '.join(CASES)}")
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_intermixed_args()
    overrides = [word for word in arguments.words if "=" in word]
    cases = [word for word in arguments.words if "=" not in word] or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    os.environ.update(ALLOCATOR)  # for both sides

    import torch

    from training.precision import choose_precision

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = f"train.precision={choose_precision('auto', device)}"
    for case in cases:
        name, *shape = CASES[case]
        with tempfile.TemporaryDirectory() as out:
            recipe = load(name, [*shape, precision, *overrides, f"out={out}"])
            print(json.dumps({"case": case} | measure(recipe, arguments.steps)), flush=True)


if __name__ == "__main__":
    main()
