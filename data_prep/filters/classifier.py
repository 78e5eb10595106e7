"""Keeps documents by a text classifier's score. It runs as an ONNX graph, and so without torch."""

import os
import tempfile
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from data_prep.errors import InputError, as_input_error, from_extra
from data_prep.filters.base import Rule, Score
from data_prep.io import scratch, storage

GRAPH, TOKENIZER, CONFIG = "model.onnx", "tokenizer.json", "config.json"
PURPOSE = "the rule `classifier`"
CONVERTED: dict[str, str] = {}
"""For each model that is no ONNX folder, the one that this process has made of it."""
_USUAL_LENGTH = 512
_MOST_CHARS_A_TOKEN = 64


def is_graph(model: str) -> bool:
    return storage.kind(model) == "directory" and storage.exists(storage.join(model, GRAPH))


class Graph:
    """A classifier in an ONNX folder."""

    def __init__(self, folder: str, shown: str) -> None:
        from tokenizers import Tokenizer

        runtime = from_extra("onnx", "onnxruntime", PURPOSE)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # each core has a worker
        with as_input_error(f"data.filters: cannot load the model {shown}", Exception):
            config = storage.read_json(storage.join(folder, CONFIG))
            self._tokenizer = Tokenizer.from_file(os.path.join(folder, TOKENIZER))
            path = os.path.join(folder, GRAPH)
            self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        task = config.get("lacuna_task", {})
        is_stock = "SequenceClassification" in str(config.get("architectures"))
        if task.get("name", "classify" if is_stock else None) != "classify":
            raise InputError(f"data.filters: {shown} is not fine-tuned to classify texts")
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # a typed `</s>` is text
        length = (self._tokenizer.truncation or {}).get("max_length", _USUAL_LENGTH)
        self._tokenizer.enable_truncation(length)
        self._most_chars = _MOST_CHARS_A_TOKEN * length
        names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        own = [str(names[index]) for index in sorted(names, key=int)]
        self.labels: list[str] = task.get("logistic", {}).get("labels", own)
        usual = "regression" if len(own) == 1 else "single_label_classification"
        self._problem = config.get("problem_type") or usual

    def logits(self, text: str) -> np.ndarray:
        """One text at a time: in a batch, its neighbours would sway the rounding of 8 bits."""
        found = self._tokenizer.encode(text[: self._most_chars])
        given = {"input_ids": found.ids, "token_type_ids": found.type_ids}
        given["attention_mask"] = found.attention_mask
        inputs = {name: np.array([given[name] or [0]], np.int64) for name in self._inputs}
        return self._session.run(None, inputs)[0][0].astype(float)

    def scores(self, text: str) -> np.ndarray:
        """For each label its probability, or the number that a regression gives."""
        logits = self.logits(text)
        if len(logits) < len(self.labels):  # one output decides between two labels
            logits = np.append(-logits, logits)
        if self._problem == "regression":
            return logits
        if self._problem == "multi_label_classification":
            return np.exp(-np.logaddexp(0, -logits))
        return np.exp(logits - np.logaddexp.reduce(logits))


class Classifier(Rule):
    """Keeps documents by the score that a model gives their start."""

    model: str = Field(min_length=1)
    """A classifier that `predict` takes, or the folder of its ONNX export."""
    label: str | None = None
    """The label whose probability is the score; null for a model with only one output."""
    threshold: float = 0.5
    """A probability, or a number on the scale of a regression."""
    keep: Literal["above", "below"] = "above"
    """Keep the documents whose score reaches the threshold, or the others."""
    _graph: Graph
    _index: int

    @field_validator("model")
    @classmethod
    def _from_any_folder(cls, model: str) -> str:
        return storage.absolute(model) if os.path.exists(os.path.expanduser(model)) else model

    @field_validator("label", mode="before")
    @classmethod
    def _as_name(cls, label: Any) -> Any:
        """YAML reads `1` and `true` as no text."""
        return str(label).lower() if isinstance(label, int) else label

    @property
    def needed_file(self) -> str:
        return self.model

    @property
    def folder(self) -> str:
        folder = CONVERTED.get(self.model, self.model)
        if not is_graph(folder):
            raise InputError(
                f"data.filters: {self.model} has no {GRAPH}, and only the commands that prepare "
                "a run make one. Name the folder of `lacuna export --format onnx`."
            )
        return folder

    @property
    def files(self) -> list[str]:
        return _files_in(self.folder)

    def send(self, folder: str) -> str:
        """Copy its files to where the workers reach them."""
        _copy(self.folder, folder)
        return folder

    def load(self, content: str) -> None:
        """`content` is the URL of its folder."""
        if not storage.is_local(content):
            _copy(content, content := tempfile.mkdtemp(dir=scratch.own()))
        self._graph = Graph(storage.absolute(content), self.model)
        labels = self._graph.labels
        wanted = labels[0] if self.label is None and len(labels) == 1 else str(self.label)
        spellings = (str, str.lower, lambda name: name.removeprefix("LABEL_"))
        found = (
            n for as_ in spellings for n, name in enumerate(labels) if as_(name) == as_(wanted)
        )
        if (index := next(found, None)) is None:
            problem = "needs a label" if self.label is None else f"has no label {self.label!r}"
            listed = ", ".join(map(repr, labels[:20]))
            raise InputError(f"data.filters: the model {self.model} {problem}. It has {listed}.")
        self._index = index

    def score(self, text: str) -> Score:
        value = float(self._graph.scores(text)[self._index])
        passes = (value >= self.threshold) == (self.keep == "above")
        return Score(self._graph.labels[self._index], value, self.threshold, passes)

    def reason_for(self, score: Score) -> str | None:
        side = "below" if self.keep == "above" else "above"
        return None if score.passes else f"{score.name}_{side}_{self.threshold:g}"


def _files_in(folder: str) -> list[str]:
    """A large graph has its weights in a file beside it."""
    names = (n for n in storage.names(folder) if n.startswith(GRAPH) or n in (TOKENIZER, CONFIG))
    return [storage.join(folder, name) for name in names]


def _copy(source: str, target: str) -> None:
    for url in _files_in(source):
        storage.copy(url, storage.join(target, os.path.basename(url)))
