"""The examples that a fine-tuning run learns from and is scored on, and the head that they need."""

import math
from collections.abc import Callable
from typing import NamedTuple

from data_prep import seeds
from data_prep.errors import InputError
from data_prep.readers.base import listing
from data_prep.settings import DataSettings
from data_prep.tasks import streaming, summary
from data_prep.tasks.fields import Example
from data_prep.tasks.head import EMBED, Head
from data_prep.tasks.labels import Labels, by_number, rename
from data_prep.tasks.reading import Dataset, read_dataset
from data_prep.tasks.settings import TaskSettings


class Splits(NamedTuple):
    head: Head
    labels: Labels
    examples: dict[str, list[Example]]
    """Those of `train` and those of `valid`. Any that a teacher is to label come last."""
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
    if data.train:
        splits = _labelled_splits(data, settings, seed, old, keeps_old, note)
    elif data.unlabelled and old:
        splits = _valid_alone(data, settings, old, note)
    else:
        raise InputError("data.train is not set. Name the file of examples to learn from.")
    return _with_unlabelled(splits, data, settings, seed, note) if data.unlabelled else splits


def _valid_alone(
    data: DataSettings, settings: TaskSettings, head: Head, note: Callable[[str], None]
) -> Splits:
    splits = Splits(head, Labels(head, by_index=True), {"train": [], "valid": []}, [])
    if data.valid and head.task == EMBED:
        raise InputError("data.valid is for labelled examples. Vectors are scored on data.holdout.")
    if data.valid:
        files = read_dataset(data.valid, "data.valid", data, settings, note, head=head)
        files.match(head)
        splits.labels.check(files.labelled)
        splits.examples["valid"] += files.labelled
        splits.understood.append(summary.describe_files(files))
    return splits


def _with_unlabelled(
    splits: Splits,
    data: DataSettings,
    settings: TaskSettings,
    seed: int,
    note: Callable[[str], None],
) -> Splits:
    """Add the texts for the teacher to label, but for those that a split has already."""

    def key(example: Example) -> tuple[object, ...]:
        return example.text, example.second, *example.options

    train, valid = splits.examples["train"], splits.examples["valid"]
    known = set(map(key, [*train, *valid]))
    read = streaming.chunks(str(data.unlabelled), "data.unlabelled", data, settings, note)
    found = [item.example for items in read for item in items if isinstance(item.example, Example)]
    new = [example for example in found if key(example) not in known]
    if not (train or new):
        raise InputError("data.unlabelled has only texts that data.valid has too")
    said = f"data.unlabelled: {len(new):,} texts for the teacher to label."
    if len(new) < len(found):
        said += f" Left out {len(found) - len(new):,} that are among the labelled examples."
    if data.max_documents and not data.train:
        new = _divided(new, data.max_documents, seed, "chosen")[0]
    if splits.head.task == EMBED:
        count = min(math.ceil(data.holdout * len(new)), len(new) - 1)
        valid, new = _divided(new, count, seed, "holdout")
    examples = {"train": [*train, *new], "valid": valid}
    return splits._replace(examples=examples, understood=[*splits.understood, said])


def _labelled_splits(
    data: DataSettings,
    settings: TaskSettings,
    seed: int,
    old: Head | None,
    keeps_old: bool,
    note: Callable[[str], None],
) -> Splits:
    assert data.train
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
    if keeps_old:
        understood += summary.describe_other_scheme(head, train)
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
