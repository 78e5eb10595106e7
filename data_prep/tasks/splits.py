"""The examples that a fine-tuning run learns from and is scored on, and the head that they need."""

import math
from collections.abc import Callable
from typing import NamedTuple

from data_prep import seeds
from data_prep.errors import InputError
from data_prep.readers.base import listing
from data_prep.settings import DataSettings
from data_prep.tasks import summary
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.labels import Labels, by_number, rename
from data_prep.tasks.reading import Dataset, read_dataset
from data_prep.tasks.settings import TaskSettings


class Splits(NamedTuple):
    head: Head
    labels: Labels
    examples: dict[str, list[Example]]
    """Those of `train` and those of `valid`."""
    understood: list[str]
    """What was understood of the files, to show to the user."""


def read_splits(
    data: DataSettings,
    settings: TaskSettings,
    seed: int,
    old: Head | None,
    keeps_old: bool,
    note: Callable[[str], None],
) -> Splits:
    """`old` is the head of the model to start from. A teacher's is kept, and another if it fits."""
    if not data.train:
        raise InputError("data.train is not set. Name the file of examples to learn from.")
    files = read_dataset(data.train, "data.train", data, settings, note)
    head = files.head()  # of all examples, since a part of them may lack a rare label
    if head.kind == "single" and len(head.labels) == 1:
        raise InputError(
            f"data.train has only the label {listing([*head.labels])}. It needs two or more."
        )
    if files.task.has_classes and not head.labels:
        raise InputError("data.train has only empty lists of labels.")
    by_index = bool(files.names)
    if old and old.labels and old.task == head.task and (keeps_old or _fits(old, head, files)):
        files.match(old)
        head = old
        by_index = True

    understood = [summary.describe_files(files)]
    train = files.labelled
    if data.max_documents:  # at random, since such files are often sorted by label
        train = _divided(train, data.max_documents, seed, "chosen")[0]
    if data.valid:
        valid_files = read_dataset(data.valid, "data.valid", data, settings, note, head=head)
        valid_files.match(head)
        understood.append(summary.describe_files(valid_files))
        valid = valid_files.labelled
        rename(valid, by_number(files.names))
    else:
        count = min(math.ceil(data.holdout * len(train)), len(train) - 1)
        valid, train = _divided(train, count, seed, "holdout")

    labels = Labels(head, by_index)
    labels.check([*train, *valid])
    if head.labels:
        understood.append(summary.describe_labels(head, train))
    if files.task.needs_names and head.is_numbered:
        understood.append(summary.ASK_FOR_NAMES)
    return Splits(head, labels, {"train": train, "valid": valid}, understood)


def _fits(old: Head, new: Head, files: Dataset) -> bool:
    """Whether the files' labels are those of the old head."""
    if files.task.settings.labels or (old.outputs, old.kind) != (new.outputs, new.kind):
        return False
    if files.task.needs_names and new.is_numbered and not old.is_numbered:
        return False  # nothing says that the numbers follow the model's order
    return Labels(old, by_index=True).fits(files.labelled)


def _divided(
    examples: list[Example], count: int, *key: int | str
) -> tuple[list[Example], list[Example]]:
    """So many of the examples at random, and the rest, both in their order."""
    order = seeds.generator(*key).permutation(len(examples))
    chosen = [examples[index] for index in sorted(order[:count])]
    return chosen, [examples[index] for index in sorted(order[count:])]
