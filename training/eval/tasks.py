"""`eval` on a task: predictions for a file's examples, and their scores."""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.readers.sources import expand
from data_prep.settings import DataSettings
from data_prep.task_files.base import LeftOut
from data_prep.task_files.dataset import read_dataset
from data_prep.tasks.base import CHAT, TASKS, Example, Head
from data_prep.tasks.labels import ASK_FOR_NAMES, Labels, named
from data_prep.tasks.settings import TaskSettings
from training.eval.metrics import Scores, baseline, gives_one_answer, measure
from training.export.huggingface import TASK
from training.export.importing import read_config, read_own

if TYPE_CHECKING:
    from training.inference.load import Reporter, Spread
    from training.inference.predict import Predictor

ONE_ANSWER = "one_answer"
ONE_ANSWER_WARNING = (
    "Warning: it gives the same answer to every example, so it has not learnt the task. "
    "Try another train.lr, more task.epochs, or more examples of the rare labels."
)
_PLACE = re.compile(r"(.*), (line|row|record) (\d+)", re.DOTALL)
_FIELDS = {"id", "prediction", "probabilities", "words", "index", "option", "start"}


def evaluate(
    name: str,
    data: DataSettings,
    task: TaskSettings,
    predictions: str | None,
    reporter: Reporter,
    spread: Spread = map,
) -> dict[str, Any]:
    """Read `data.input`, show what was understood of it, and score the model on it."""
    if task.name == CHAT:
        from training.eval.chat import score_conversations  # it loads torch

        dataset = read_dataset(str(data.input), "FILE", data, task, reporter.note)
        reporter.note(dataset.describe())
        examples = dataset.examples[: data.max_documents]
        return score_conversations(name, examples, data, reporter, spread)
    if predictions:
        check_output(predictions, str(data.input))
    evaluation = read_examples(name, "FILE", data, task, reporter, not predictions)
    scores = evaluation.score(evaluation.load(spread), predictions)
    if scores.get(ONE_ANSWER):
        reporter.note(ONE_ANSWER_WARNING)
    return scores


def read_examples(
    name: str, key: str, data: DataSettings, task: TaskSettings, reporter: Reporter, labelled: bool
) -> Evaluation:
    """The records of `data.input`, which the user named as `key`."""
    head = read_own(name)[1].head
    if head and head.task != task.name:
        head = None  # refused when the model is loaded, unless it writes text for either task
    dataset = read_dataset(str(data.input), key, data, task, reporter.note, labelled, head)
    if head and head.labels:
        if dataset.task.needs_names:
            head = named(head, dataset.names)
        dataset.match(head)
        Labels(head).check(dataset.labelled)
    reporter.note(dataset.describe())
    return Evaluation(name, dataset.first(data.max_documents), data, task, reporter, head)


@dataclass(frozen=True)
class Evaluation:
    """The records on which the model of this `name` is to be scored."""

    name: str
    records: Sequence[Example | LeftOut]
    data: DataSettings
    task: TaskSettings
    reporter: Reporter
    head: Head | None = None
    """It gives other names to the model's labels."""

    def load(self, spread: Spread = map) -> Predictor:
        from training.inference.predict import Predictor  # it loads torch

        return Predictor.load(self.name, self.task, self.data.given_seq_len, spread)

    def score(self, predictor: Predictor, predictions: str | None = None) -> Scores:
        """Predict every example, and score those that have a gold label."""
        head = replace(predictor.head, labels=(self.head or predictor.head).labels)
        predictor.head = head
        examples = [record for record in self.records if isinstance(record, Example)]
        labelled = [example for example in examples if example.label is not None]
        lacks_names = self._describe_labels(head, labelled)
        first, *_ = predictor.encoder.parts(examples, None)
        self.reporter.note(predictor.encoder.describe(first.row, examples))

        with self.reporter.bar("Scoring") as update:
            found = predictor.predict(examples, update)
        if predictions:
            write_predictions(predictions, self.records, found)
        counts = {"examples": len(labelled or examples), "cut": len(predictor.encoder.cut)}
        counted = sum(isinstance(record, Example) or record.is_counted for record in self.records)
        if counted > counts["examples"]:
            counts["left_out"] = counted - counts["examples"]
        if not labelled:
            return counts
        scored = [each for each, e in zip(found, examples, strict=True) if e.label is not None]
        scores = measure(head, labelled, scored, self.data.language)
        if lacks_names:
            scores = {"accuracy": scores["accuracy"]}
        majority = baseline(head, labelled, self.data.language)
        scores |= {f"majority_{key}": majority[key] for key in scores if key in majority}
        return counts | scores | ({ONE_ANSWER: True} if gives_one_answer(labelled, scored) else {})

    def _describe_labels(self, head: Head, examples: Sequence[Example]) -> bool:
        """Show how the examples' labels meet the model's. True if only accuracy can be scored."""
        if not (examples and head.labels):
            without = sum(example.label == [] for example in examples)
            if without and self.task.unanswerable is None and not head.unanswerable:
                self.reporter.note(
                    f"Warning: {without:,} questions have no answer, but {self.name} is not known "
                    "to have learnt that. If it was trained on SQuAD 2.0, set "
                    "task.unanswerable=true."
                )
            return False
        labels = Labels(head)
        self.reporter.note(labels.describe(examples))
        # Lacuna sorts a model's labels, unless it was told the order of the data set's numbers.
        knows_order = TASK in read_config(self.name) and list(head.labels) != sorted(head.labels)
        is_doubtful = head.is_numbered or (labels.are_numbers_in(examples) and not knows_order)
        lacks_names = TASKS[head.task].needs_names and is_doubtful
        if lacks_names:
            self.reporter.note(ASK_FOR_NAMES)
        return lacks_names


def describe(scores: dict[str, Any], between: str) -> str:
    """The scores as text, with `between` between them. Each has its baseline beside it."""

    def shown(name: str) -> str:
        if scores[name] is None or scores[name] is True:
            return "yes" if scores[name] else "none"
        return f"{round(scores[name], 4):,}"

    def beside(name: str) -> str:
        return f" (majority baseline {shown(name)})" if name in scores else ""

    own = (name for name in scores if name != ONE_ANSWER and not name.startswith("majority_"))
    return between.join(f"{name}: {shown(name)}{beside(f'majority_{name}')}" for name in own)


def _is_of_a_run_without_receipts(url: str) -> bool:
    """Whether it stands beside a run's scores, exactly as a run without receipts wrote it."""
    folder, name = posixpath.split(storage.absolute(url))
    is_in_run = ownership.is_json_with(storage.join(folder, "scores.json"), "cut")
    if not (is_in_run and name == "predictions.jsonl"):
        return False
    content = storage.read(url)
    try:
        records = list(map(json.loads, content.splitlines()))
        return all(each.keys() <= _FIELDS for each in records) and content == _serialised(records)
    except (ValueError, AttributeError):
        return False


PREDICTIONS = ownership.File(_is_of_a_run_without_receipts, has_receipt=True)


def check_output(
    url: str, inputs: str, option: str = "--predictions", kind: ownership.File = PREDICTIONS
) -> None:
    """Raise unless a file of this kind may be written to the URL. `inputs` are to be read."""
    for source in expand(inputs, "FILE", None, os.devnull, lambda _: None):
        if _real(source.url) == _real(url):
            raise InputError(f"{option} {url} is one of the files to score. Name another.")
    kind.check(url)


def _real(url: str) -> str:
    url = storage.absolute(url)
    return os.path.realpath(url) if storage.is_local(url) else url


def write_predictions(
    url: str, records: Sequence[Example | LeftOut], found: list[dict[str, Any]]
) -> None:
    """Write a JSON line for each record. `found` has the prediction for each example."""
    places = [_PLACE.findall(record.place)[0] for record in records]
    has_several_files = len({place[0] for place in places}) > 1
    waiting = iter(found)
    lines = []
    for record, (file, unit, number) in zip(records, places, strict=True):
        if isinstance(record, LeftOut):
            line = {"prediction": None, "left_out": record.reason}
        else:
            line = next(waiting) if record.id is None else {"id": record.id} | next(waiting)
        if has_several_files:
            line = line | {"file": storage.public(file)}
        lines.append(line | {unit: int(number)})
    PREDICTIONS.write(url, _serialised(lines))


def _serialised(records: list[dict[str, Any]]) -> bytes:
    lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    return "".join(lines).encode(errors="backslashreplace")
