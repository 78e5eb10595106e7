"""Compares an ONNX file, run by onnxruntime, with the model that it was made from."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np
import torch

from data_prep.errors import RunError
from data_prep.objectives.base import Row
from data_prep.tasks import layout
from data_prep.tasks.base import TASKS
from data_prep.tokenizer import folder as tokenizers
from training.eval.tasks import Evaluation
from training.export import onnx
from training.export.locate import located
from training.export.vectors import AfterPooling
from training.inference.load import Reporter, load_model
from training.model.architecture import Architecture
from training.model.stack import Transformer
from training.tasks.base import Arrays, ids_and_mask, padded, tensors
from training.tasks.labelling import Labelling, pooled, token_mean

_TEXT = (
    "The committee met in Lisbon on Monday, and agreed after a long and lively debate that the "
    "old bridge should stay. Not everyone was pleased: 12 of its 40 members voted against. "
)
_CHECKED_LENGTHS = ([9], [40, 23, 5], [200, 131])
"""The rows of each batch that is checked. The last are longer than ModernBERT's window."""
_TIMED_TOKENS = 128
_TIMINGS = 15
_MOST_ERROR, _NOTABLE_INT8_ERROR = 1e-3, 0.2


class _Session:
    def __init__(self, folder: str, arch: Architecture) -> None:
        runtime = onnx.runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        path = os.path.join(folder, onnx.FILE)
        self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._arch = arch

    def __call__(self, arrays: Arrays) -> np.ndarray:
        """[batch, outputs] for a whole sequence, or else [batch, length, outputs]."""
        ids = arrays["ids"]
        given = ids, arrays.get("mask", np.ones_like(ids)), arrays.get("segments", 0 * ids)
        names = onnx.input_names(self._arch)
        feed = {name: each.astype(np.int64) for name, each in zip(names, given, strict=False)}
        first, *others = self._session.run(None, feed)
        return np.stack([first, *others], -1) if others and not self._arch.embeds else first

    def compute(self, task: Labelling, rows: list[Row]) -> list[np.ndarray]:
        """What a `Predictor` asks of its model."""
        arrays = task.arrays(rows, len(rows))
        found = self(arrays)
        return task.by_row(found.reshape(-1, found.shape[-1])[arrays["positions"]], rows)


def compare(
    name: str, folder: str, int8: bool, examples: Evaluation | None, reporter: Reporter
) -> dict[str, Any]:
    """Raises if a file in fp32 computes anything else than the model."""
    family, arch, embedder = onnx.read_encoder(name)
    after_pooling = AfterPooling(embedder) if embedder else None
    original = partial(_outputs, load_model(name, family, arch), after_pooling)
    session = _Session(folder, arch)
    batch = partial(_batch, layout.unchanged(tokenizers.from_path(located(name))), arch)
    error = max(_error(original, session, batch(lengths)) for lengths in _CHECKED_LENGTHS)
    if not (int8 or error <= _MOST_ERROR):
        raise RunError(f"the ONNX graph's outputs differ from the model's, by {error:.2g}")
    if not error <= _NOTABLE_INT8_ERROR:
        reporter.note("Warning: 8 bits change this model's outputs much. Score it with data.valid.")

    timed = batch([_TIMED_TOKENS])
    latencies = _latencies([original, session], timed)
    graph = (entry for entry in os.scandir(folder) if entry.name.startswith(onnx.FILE))
    sizes = 4 * arch.parameters, sum(entry.stat().st_size for entry in graph)
    sides: list[dict[str, Any]] = [
        {"bytes": size, "latency_ms": round(1000 * seconds, 3)}
        for size, seconds in zip(sizes, latencies, strict=True)
    ]
    if examples:
        ours = examples.load()
        theirs = replace(ours, compute=partial(session.compute, ours.labelling))
        names = TASKS[ours.head.task].score_names(ours.head)
        for side, scores in zip(sides, map(examples.score, (ours, theirs)), strict=True):
            side["scores"] = {key: scores[key] for key in names if key in scores}
    return {
        "original": sides[0],
        "onnx": sides[1],
        "tokens": timed["ids"].shape[1],
        "speedup": round(latencies[0] / latencies[1], 2),
        "error": error,
    }


def _batch(tokenizer: tokenizers.Fitted, arch: Architecture, lengths: list[int]) -> Arrays:
    """Rows of a sample text with about these lengths. All but the first hold a pair."""
    joiner = layout.Template(tokenizer.pipeline)
    ids = joiner.encode([_TEXT * 10])[0].ids
    rows = []
    for number, length in enumerate(lengths):
        count = max(2, min(length, arch.positions) - joiner.specials(2 if number else 1))
        texts = [ids[: count // 2], ids[count // 2 : count]] if number else [ids[:count]]
        rows.append(joiner.join(*texts)[0])
    sequences = [row["original"] for row in rows]
    width = max(map(len, sequences))
    arrays = ids_and_mask(sequences, len(rows), width, tokenizer.vocabulary.pad)
    if arch.takes_segments:
        arrays["segments"] = padded([row["segments"] for row in rows], len(rows), width, 0)
    return arrays


@torch.no_grad()
def _outputs(model: Transformer, after_pooling: AfterPooling | None, arrays: Arrays) -> np.ndarray:
    """What the graph should give, by Lacuna's own code."""
    inputs, arch = tensors(arrays, torch.device("cpu")), model.arch
    mask = inputs.get("mask")
    states = model.encode(inputs["ids"], mask, inputs.get("segments"))
    if not arch.head:
        return model.token_logits(states).numpy()
    if after_pooling:
        return after_pooling(pooled(states, mask, arch.head.kind)[:, 0]).numpy()
    if arch.head.task in ("classify", "choice"):
        states = (token_mean(states, mask) if arch.mean_pooling else states)[:, 0]
    return model.task_logits(states).numpy()


def _error(original: Callable[[Arrays], np.ndarray], session: _Session, arrays: Arrays) -> float:
    """The norm of the difference, over that of the original's outputs."""
    expected, found = original(arrays), session(arrays)
    if expected.ndim == 3 and "mask" in arrays:
        expected, found = expected[arrays["mask"]], found[arrays["mask"]]
    size = max(float(np.linalg.norm(expected)), 1)
    return float(np.linalg.norm(found - expected) / size)


def _latencies(models: list[Callable[[Arrays], np.ndarray]], arrays: Arrays) -> list[float]:
    """The median seconds of each. They take turns, so that a busy machine slows them alike."""
    rounds = [[timeit(partial(m, arrays), number=1) for m in models] for _ in range(_TIMINGS)]
    return np.median(rounds, 0).tolist()
