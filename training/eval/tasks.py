"""`eval` on a task: predictions for a file's examples, and their scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from data_prep.settings import DataSettings
from data_prep.tasks.fields import Example
from data_prep.tasks.labels import Labels
from data_prep.tasks.reading import read_examples
from data_prep.tasks.settings import TaskSettings
from training.eval import predictions as predictions_file
from training.export.importing import read_model
from training.progress import Reporter


def evaluate(
    name: str, data: DataSettings, task: TaskSettings, predictions: str | None, reporter: Reporter
) -> dict[str, Any]:
    file = str(data.input)
    if predictions:
        predictions_file.FILE.check(predictions)
    if (head := read_model(name)[1].head) and head.task == task.name == "classify":
        task = task.model_copy(update={"kind": head.kind})
    examples = _read(file, data, task, reporter, labelled=not predictions)
    if predictions and any(example.label is not None for example in examples):
        examples = _read(file, data, task, reporter, labelled=True)
    if head and head.labels and head.task == task.name and examples[0].label is not None:
        labels = Labels(head, by_index=True)
        for example in examples:
            labels.of(example)
    seq_len = data.seq_len if "seq_len" in data.model_fields_set else None
    return score(name, examples, task, seq_len, data.language, predictions, reporter)


def _read(
    file: str, data: DataSettings, task: TaskSettings, reporter: Reporter, labelled: bool
) -> list[Example]:
    return read_examples(file, "FILE", data, task, reporter.note, labelled)[: data.max_documents]


def score(
    name: str,
    examples: Sequence[Example],
    task: TaskSettings,
    seq_len: int | None,
    language: str,
    predictions: str | None,
    reporter: Reporter,
) -> dict[str, Any]:
    from training.eval.metrics import measure
    from training.inference.predict import Predictor

    predictor = Predictor.load(name, task, seq_len)
    with reporter.bar("Scoring") as update:
        found = predictor.predict(
            examples, lambda done, total: update(done, total, f"{done:,}/{total:,} sequences")
        )
    if predictions:
        ids = ({} if example.id is None else {"id": example.id} for example in examples)
        predictions_file.write(predictions, [a | b for a, b in zip(ids, found, strict=True)])
    counts = {"examples": len(examples), "cut": len(predictor.encoder.cut)}
    if examples[0].label is None:
        return counts
    head = replace(predictor.head, task=str(task.name))
    return counts | measure(head, examples, found, language)


def describe(scores: dict[str, Any], between: str) -> str:
    shown = {
        name: "none" if value is None else f"{round(value, 4):,}" for name, value in scores.items()
    }
    return between.join(f"{name}: {value}" for name, value in shown.items())
