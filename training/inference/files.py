"""`lacuna predict` and `lacuna embed`: a model's answer to each record of a file."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import torch

from data_prep.errors import InputError
from data_prep.io import ownership, tables
from data_prep.settings import DataSettings
from data_prep.task_files.base import LeftOut
from data_prep.task_files.dataset import Item, chunks
from data_prep.tasks.base import CHAT, Example
from data_prep.tasks.labels import named
from data_prep.tasks.settings import TaskSettings
from training.export.importing import read_own
from training.export.vectors import AfterPooling
from training.inference.chat import Answerer, is_chat_model
from training.inference.load import Reporter, Spread, cache_no_kernels
from training.inference.predict import Predictor, load_embedder

OUTPUT = ownership.File(lambda url: False, has_receipt=True)
"""Its columns are the user's, so only its receipt shows that Lacuna wrote it."""
_LEFT_OUT = "left_out"


def task_of(name: str, given: str | None) -> str:
    """The task that a model was fine-tuned for, unless the user has named one."""
    arch = read_own(name)[1]
    head = arch.head
    if given in (None, CHAT) and is_chat_model(name, arch):
        return CHAT
    if given == CHAT:
        raise InputError(f"{name} has no chat template. Use `lacuna finetune chat` on it first.")
    if not (given or head):
        raise InputError(
            f"{name} does not say which task it does. Fine-tune it first; or, for a published "
            "model that writes, set task.name=summarize or task.name=translate."
        )
    return given or str(head and head.task)


def predict(
    name: str, data: DataSettings, task: TaskSettings, to: str, reporter: Reporter, spread: Spread
) -> dict[str, int]:
    """Write each record of `data.input` with its prediction. Returns what was counted."""
    write = tables.writer_for(to)
    cache_no_kernels()
    predictor: Predictor | Answerer
    if task.name == CHAT:
        predictor = Answerer(name, spread)
    else:
        predictor = Predictor.load(name, task, data.given_seq_len, spread)
        predictor.head = named(predictor.head, task.labels) if task.labels else predictor.head
    columns = _Columns(predictor, data, task)
    counts = dict.fromkeys(("examples", "cut", "left_out"), 0)

    def labelled() -> Iterator[tables.Records]:
        for items in _chunks(data, task, reporter, "Labelling"):
            examples = [item.example for item in items if isinstance(item.example, Example)]
            found = iter(predictor.predict(examples))
            counts["examples"] += len(examples)
            counts["cut"] += len(predictor.cut)
            counts["left_out"] += len(items) - len(examples)
            yield [columns.row(item, found) for item in items]

    with OUTPUT.writing(to) as path:
        write(labelled(), path, reporter.note)
    return counts


class _Columns:
    """The columns of `predict`'s output, which are the same for every record."""

    def __init__(
        self, predictor: Predictor | Answerer, data: DataSettings, task: TaskSettings
    ) -> None:
        self._data, self._task = data, task
        values, example = next((v, e) for v, e, _ in self._items() if isinstance(e, Example))
        [first] = predictor.predict([example])
        if example.words and example.words in values.values():
            del first["words"]
        self._predicted = list(first)
        self._ours = {*first, _LEFT_OUT}

    def row(self, item: Item, predictions: Iterator[dict[str, Any]]) -> tables.Row:
        own = item.values
        if not self._ours.isdisjoint(own):
            own = {self._renamed.get(name, name): value for name, value in own.items()}
        if isinstance(item.example, LeftOut):
            reason = item.example.problem or item.example.reason
            added = dict.fromkeys(self._predicted) | {_LEFT_OUT: reason}
        else:
            found = next(predictions)
            added = {name: found[name] for name in self._predicted}
        return tables.Row(own, added, item.stored)

    @cached_property
    def _renamed(self) -> dict[str, str]:
        """A free name for each of the user's columns that has one of ours.

        Any later record may have more fields, so this reads all of them.
        """
        items = islice(self._items(), self._data.max_documents)
        taken = {name for item in items for name in item.values}

        def free(name: str) -> str:
            return free(f"input_{name}") if name in taken else name

        return {name: free(name) for name in self._ours}

    def _items(self) -> Iterator[Item]:
        """Without notes, since the pass that labels the records shows the same."""
        read = chunks(str(self._data.input), "FILE", self._data, self._task, lambda _: None)
        return chain.from_iterable(read)


def embed(
    name: str, data: DataSettings, to: str, reporter: Reporter, spread: Spread
) -> dict[str, int]:
    """Write a row for each record of `data.input`. One without a text counts as an empty text."""
    cache_no_kernels()
    predictor, own = load_embedder(name, data.given_seq_len, spread)
    encoder, after_pooling = predictor.encoder, AfterPooling(own)

    def vectors(texts: list[str]) -> np.ndarray:
        parts = encoder.parts([Example("", own.prompt + text) for text in texts], None)
        none = np.zeros((0, predictor.arch.hidden), np.float32)
        pooled = np.concatenate([none, *predictor.outputs([part.row for part in parts])])
        return after_pooling(torch.from_numpy(pooled)).numpy()

    width = vectors([]).shape[1]
    counts = dict.fromkeys(("examples", "cut", "empty"), 0)
    with OUTPUT.writing(to) as path, open(path, "wb") as file:
        _write_header(file, 0, width)
        for items in _chunks(data, encoder.task, reporter, "Embedding"):
            texts = [each.text if isinstance(each, Example) else "" for _, each, _ in items]
            file.write(vectors(texts).astype("<f4").tobytes())
            counts["examples"] += len(texts)
            counts["cut"] += len(encoder.cut)
            counts["empty"] += texts.count("")
        file.seek(0)
        _write_header(file, counts["examples"], width)
    return counts | {"width": width}


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    """NumPy pads it, so that it keeps its length as the rows grow."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)


def _chunks(
    data: DataSettings, task: TaskSettings, reporter: Reporter, title: str
) -> Iterator[list[Item]]:
    """The records up to `data.max_documents`, with their progress shown."""
    done = 0
    with reporter.bar(title) as update:
        for items in chunks(str(data.input), "FILE", data, task, reporter.note):
            items = items[: data.max_documents - done] if data.max_documents else items
            yield items
            done += len(items)
            update(done, None, f"{done:,} records")
            if done == data.max_documents:
                break
        update(done, done, f"{done:,} records")
