"""Tokens a second and peak memory, beside the `transformers` Trainer or a plain loop.

A mixture also runs beside the dense model of its active size.
All sides stay alive and take steps in turn, so that a busy machine slows them alike.
Run it as `python -m benchmarks.speed [CASE…] [KEY=VALUE…]`.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import cases, machine, sides
from benchmarks.sides import Turn
from pipeline.launch.capacity import ALLOCATOR
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from training.kernels.linear import peak_flops
from training.perf import timing
from training.settings import EXPERT_KEYS

_WARM_UP = 2
_Side = Callable[[Recipe, Connection], None]


@contextmanager
def running(side: _Side, recipe: Recipe, environment: dict[str, str]) -> Iterator[Connection]:
    """Start a side in a process of its own, with these variables, and yield the pipe to it."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=side, args=(recipe, theirs))
    before = os.environ.copy()
    os.environ.update(environment)
    process.start()
    os.environ.clear()
    os.environ.update(before)
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def step(side: Connection) -> Turn:
    side.send(None)
    return side.recv()


def _summary(recipe: Recipe, turns: Sequence[Turn]) -> dict[str, int]:
    tokens = recipe.train.batch_size * recipe.data.seq_len
    seconds = statistics.median(turn.seconds for turn in turns)
    return {"tokens_per_s": round(tokens / seconds), "peak_mb": turns[-1].peak_bytes >> 20}


def _peak_flops(precision: str) -> float:
    """The best of many products, right after the steps: a shared machine's speed drifts."""
    return max(peak_flops.__wrapped__(machine.device(), precision) for _ in range(10))


def _peer(recipe: Recipe, mode: str) -> tuple[_Side, Recipe, dict[str, str]]:
    if mode == "dense":  # Lacuna's own model of a mixture's active size
        keys = {"ffn": recipe.architecture().active_ffn, **dict.fromkeys(EXPERT_KEYS)}
        return sides.lacuna, recipe.changed("model", family=recipe.family.dense, **keys), ALLOCATOR
    side = partial(sides.plain_distillation if recipe.teacher else sides.trainer, mode=mode)
    return side, recipe, {} if mode == "defaults" else ALLOCATOR


def measure(recipe: Recipe, steps: int, peer_modes: list[str]) -> Iterator[dict[str, Any]]:
    """A report for each peer. All are against the same steps of Lacuna's."""
    with running(sides.lacuna, recipe, ALLOCATOR) as ours:
        with ExitStack() as stack:
            pipes = [ours, *(stack.enter_context(running(*_peer(recipe, m))) for m in peer_modes)]
            for pipe in pipes:
                pipe.recv()  # each side's first step
            rounds = [list(map(step, pipes)) for _ in range(_WARM_UP + steps)][_WARM_UP:]
        # Taking turns gives the loader time that it does not have in a run, so these go unbroken.
        records = [step(ours).record for _ in range(2 + steps // 4)]
        peak = _peak_flops(recipe.train.precision)

    our_turns, *their_turns = zip(*rounds, strict=True)
    our_summary = _summary(recipe, our_turns)
    waited = sum(r["data_wait_s"] for r in records) / sum(r["step_s"] for r in records)
    tokens_per_s = statistics.median(record["tokens_per_s"] for record in records)
    flops = tokens_per_s * timing.flops_per_token(
        recipe.architecture(), recipe.objective, recipe.data.seq_len, jobs.teacher_of(recipe)
    )
    for mode, turns in zip(peer_modes, their_turns, strict=True):
        ratios = [peer.seconds / own.seconds for own, peer in zip(our_turns, turns, strict=True)]
        peer_summary = _summary(recipe, turns)
        yield {
            "precision": recipe.train.precision,
            "peer_has": mode,
            "lacuna": our_summary,
            "peer": peer_summary,
            "peak_gflop_per_s": round(peak / 1e9),
            "gflop_per_s": round(flops / 1e9),
            "utilisation": round(flops / peak, 2),
            "speed_ratio": round(statistics.median(ratios), 2),
            "quartiles": [round(ratio, 2) for ratio in statistics.quantiles(ratios)[::2]],
            "memory_ratio": round(our_summary["peak_mb"] / peer_summary["peak_mb"], 2),
            "data_wait_percent": round(100 * waited, 3),
        }


def main() -> None:
    known = cases.available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"KEY=VALUE, or some of {', '.join(known)}")
    parser.add_argument("--steps", type=int, default=12)
    modes = ["fair", "compiled", "defaults"]
    parser.add_argument("--peer", choices=modes, action="append", help="may be repeated")
    arguments = parser.parse_intermixed_args()
    overrides = [word for word in arguments.words if "=" in word]
    wanted = [word for word in arguments.words if "=" not in word] or list(known)
    unknown = set(wanted) - set(known)
    if unknown:
        parser.error(f"no such case: {', '.join(unknown)}")
    if arguments.steps < 2:
        parser.error("quartiles need --steps of 2 or more")
    for case in wanted:
        with cases.prepared(case, overrides) as recipe:
            peers = [*(arguments.peer or ["fair"]), *(["dense"] if recipe.family.dense else [])]
            for report in measure(recipe, arguments.steps, peers):
                print(json.dumps({"case": case} | report), flush=True)


if __name__ == "__main__":
    main()
