"""Tokens a second and peak memory, beside the `transformers` Trainer or a plain loop.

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
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch

from benchmarks import sides
from pipeline.diagnostics.synthetic import write_synthetic_shards
from pipeline.launch.capacity import ALLOCATOR
from pipeline.recipe.schema import Recipe
from pipeline.resolve.defaults import load
from pipeline.resolve.settings import Training
from training.checkpoint import imported
from training.checkpoint.imported import Described
from training.distributed.precision import choose_precision
from training.families import FAMILIES
from training.kernels.linear import peak_flops
from training.models.initial import initial_weight
from training.perf import costs

_SMALL = [
    *("model.layers=4", "model.hidden=256", "model.heads=4", "tokenizer.vocab_size=50000"),
    *("data.seq_len=128", "train.batch_size=16", "train.optimizer=adamw", "model.dropout=0.1"),
]
CASES = {
    **{name: [f"{name}-tiny", *_SMALL] for name in FAMILIES if name != "distilbert"},
    # The Trainer carries no memory from one segment to the next.
    "xlnet": ["xlnet-tiny", *_SMALL, "objective.segments=1"],
    "gpt2-small": ["gpt2-small", "train.batch_size=2"],
    "bert-base": ["bert-base", "train.batch_size=4"],
    "bart-base": ["bart-base", "train.batch_size=4"],
    "distill": ["distilbert", *_SMALL, "model.layers=2"],
    "distilbert": ["distilbert", "data.seq_len=128", "train.batch_size=16"],
}
_BASE = [
    "model.layers=12",
    "model.hidden=768",
    "model.heads=12",
    "data.seq_len=512",
    "train.batch_size=64",
]
GPU_CASES = {
    **{name: [*CASES[name], *_BASE] for name in FAMILIES if name in CASES and name != "distilbert"},
    "gpt2-small": ["gpt2-small", "train.batch_size=64", "train.micro_batch_size=32"],
    "gpt2-xl": ["gpt2-xl", "train.batch_size=32", "train.micro_batch_size=4"],
    "distilbert": ["distilbert", "train.batch_size=32"],
}
_WARM_UP = 2
_Report = dict[str, Any]


def _start(side: Callable[[Recipe, Connection], None], recipe: Recipe, tuned: bool) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    with mock.patch.dict(os.environ, ALLOCATOR if tuned else {}):
        multiprocessing.get_context("spawn").Process(target=side, args=(recipe, theirs)).start()
    theirs.close()
    return ours


def _with_teacher(recipe: Recipe) -> Recipe:
    """A BERT of twice the layers, with random weights."""
    bert = recipe.changed("model", family="bert", layers=2 * recipe.model.layers)
    arch = Training.of(bert).architecture(Training.of(recipe).expected_vocabulary)
    weights = {name: initial_weight(arch, name, shape, 1) for name, shape in arch.shapes().items()}
    imported.store(f"{recipe.out}/teacher", "random", Described("bert", arch), weights)
    return recipe.model_copy(update={"imported_teacher": arch})


def _step(side: Connection) -> _Report:
    side.send(True)
    return side.recv()


def measure(recipe: Recipe, steps: int, peer_has: str) -> _Report:
    write_synthetic_shards(Training.of(recipe), f"{recipe.out}/shards")
    side: Callable[..., None] = partial(sides.transformers, has=peer_has)
    if recipe.model.family == "distilbert":
        recipe, side = _with_teacher(recipe), sides.plain_distillation
    ours, peer = _start(sides.lacuna, recipe, True), _start(side, recipe, peer_has != "defaults")
    for each in (ours, peer):
        each.recv()  # its first step
    pairs = [(_step(ours), _step(peer)) for _ in range(_WARM_UP + steps)][_WARM_UP:]
    peer.send(False)
    # Taking turns gives the loader time that it does not have in a run, so these go unbroken.
    unbroken = [_step(ours)["record"] for _ in range(2 + steps // 4)]
    peak = _peak(recipe.train.precision)
    ours.send(False)

    ratios = sorted(theirs["seconds"] / mine["seconds"] for mine, theirs in pairs)
    tokens = recipe.train.batch_size * recipe.data.seq_len
    report: _Report = {"precision": recipe.train.precision, "peer_has": peer_has}
    for name, turns in zip(("lacuna", "peer"), zip(*pairs, strict=True), strict=True):
        seconds = statistics.median(turn["seconds"] for turn in turns)
        report[name] = {"tokens_per_s": round(tokens / seconds), "peak_mb": turns[-1]["peak"] >> 20}
    waited = sum(r["data_wait_s"] for r in unbroken) / sum(r["step_s"] for r in unbroken)
    arch, teacher = (
        Training.of(recipe).architecture(Training.of(recipe).expected_vocabulary),
        Training.of(recipe).teacher,
    )
    flops = costs.flops_per_token(arch, recipe.objective, recipe.data.seq_len, teacher)
    speed = statistics.median(record["tokens_per_s"] for record in unbroken)
    return report | {
        "peak_gflop_per_s": round(peak / 1e9),
        "gflop_per_s": round(speed * flops / 1e9),
        "utilisation": round(speed * flops / peak, 2),
        "speed_ratio": round(statistics.median(ratios), 2),
        "quartiles": [round(ratio, 2) for ratio in statistics.quantiles(ratios)[::2]],
        "memory_ratio": round(report["lacuna"]["peak_mb"] / report["peer"]["peak_mb"], 2),
        "data_wait_percent": round(100 * waited, 3),
    }


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _peak(precision: str) -> float:
    """The best of many products, right after the steps: a shared machine's speed drifts."""
    return max(peak_flops.__wrapped__(_device(), precision) for _ in range(10))


def main() -> None:
    on_gpu = _device().type == "cuda"
    known = GPU_CASES if on_gpu else CASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"KEY=VALUE, or some of {', '.join(known)}")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--peer", choices=["fair", "compiled", "defaults"], default="fair")
    arguments = parser.parse_intermixed_args()
    overrides = [word for word in arguments.words if "=" in word]
    cases = [word for word in arguments.words if "=" not in word] or list(known)
    if unknown := set(cases) - set(known):
        parser.error(f"no such case: {', '.join(unknown)}")
    usual = [f"train.precision={choose_precision('auto', _device())}"]
    usual += ["train.compile=true"] * on_gpu  # as in any run that is long enough to be timed
    for case in cases:
        name, *shape = known[case]
        with tempfile.TemporaryDirectory() as out:
            recipe = load(name, [*shape, *usual, *overrides, f"out={out}"])
            report = measure(recipe, arguments.steps, arguments.peer)
            print(json.dumps({"case": case} | report), flush=True)


if __name__ == "__main__":
    main()
