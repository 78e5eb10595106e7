"""A fine-tuning run's data. All of it is read and checked before anything is written."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from data_prep import seeds
from data_prep.errors import InputError
from data_prep.io import scratch, storage
from data_prep.objectives.base import Row
from data_prep.shards.manifest import Manifest
from data_prep.tasks import layout, storing
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.labels import Labels, counted, head_for
from data_prep.tasks.reading import read_examples
from data_prep.tasks.settings import WRITING
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.folder import Draft, Fitted
from data_prep.tokenizer.train import train_up_to
from pipeline.display import Display
from pipeline.recipe.schema import Recipe
from pipeline.run.folder import RunFolder
from training.checkpoint import imported
from training.export.importing import read_config
from training.inference.encoding import encoder_for, source_tokenizer


@dataclass
class TaskData:
    draft: Draft
    tokenizer: Fitted
    source: Tokenizer | None
    rows: dict[str, list[Row]]
    counts: dict[str, dict[str, int]]
    valid: list[Example]
    seed: int
    segments: bool
    """Whether the model takes segment ids."""
    tokenizer_config: dict[str, str]

    def write(self, tokenizer: str, shards: str) -> Manifest:
        """Fill a run's tokenizer folder and its shards folder."""
        tokenizers.store(
            self.draft, self.tokenizer, self.segments, tokenizer, "task", **self.tokenizer_config
        )
        if self.source:
            storage.write(storage.join(tokenizer, tokenizers.SOURCE), self.source.to_str())
        vocabulary = self.tokenizer.vocabulary
        return storing.write(shards, self.rows, self.counts, self.valid, vocabulary, self.seed)


def read(recipe: Recipe, display: Display) -> tuple[Head, Labels, dict[str, list[Example]]]:
    """The head that the recipe's model gets, and each split's examples."""
    data, task, family = recipe.data, recipe.task, recipe.family
    if task.name not in (known := (*family.task_classes, *family.writes)):
        raise InputError(
            f"a {recipe.model.family} model cannot {task.name}. It can: {', '.join(known)}."
        )
    if not data.train:
        raise InputError("data.train is not set. Name the file of examples to learn from.")
    train = read_examples(data.train, "data.train", data, task, display.note)
    head, own = head_for(task, train), False  # of all, since a part may lack a rare label
    if data.max_documents:  # such files are often sorted by label
        train = _divided(train, data.max_documents, recipe.seed, "chosen")[0]
    if data.valid:
        valid = read_examples(data.valid, "data.valid", data, task, display.note)
    else:
        count = min(math.ceil(data.holdout * len(train)), len(train) - 1)
        valid, train = _divided(train, count, recipe.seed, "holdout")
    model = recipe.imported_teacher or recipe.imported
    if model and (old := model.head) and old.task == head.task and old.labels:
        same = len(old.labels) == len(head.labels) and old.kind == head.kind and not task.labels
        own = bool(recipe.teacher) or (same and Labels(old, by_index=True).fits(train))
        head = old if own else head
    labels = Labels(head, by_index=own or bool(task.labels))
    if head.labels:
        for example in (*train, *valid):
            labels.of(example)
    return head, labels, {"train": train, "valid": valid}


def _divided(
    examples: list[Example], count: int, *key: int | str
) -> tuple[list[Example], list[Example]]:
    """So many at random, and the rest."""
    order = seeds.generator(*key).permutation(len(examples))
    first, rest = ([examples[i] for i in sorted(part)] for part in (order[:count], order[count:]))
    return first, rest


def fit(recipe: Recipe, run: RunFolder, display: Display) -> tuple[Recipe, TaskData | None]:
    """The recipe with its head and its steps; and the data, unless the run has it as shards."""
    assert recipe.imported
    stored, data = imported.describe(run.init), None
    if run.has_shards and stored and (head := stored.arch.head):
        rows = Manifest.load(run.shards).splits["train"]["rows"]
        source = stored.arch.source_layers, stored.arch.source_vocab_size
        if head.task not in (*recipe.family.task_classes, *recipe.family.writes):
            return recipe, None  # another recipe's run, which is refused by its keys
    else:
        head, labels, splits = read(recipe, display)
        data = _encode(recipe, labels, splits)
        if head.labels:
            display.note(counted(head, splits["train"]))
        rows = len(data.rows["train"])
        source = (_source_layers(recipe), data.source.get_vocab_size()) if data.source else (0, 0)
    arch = recipe.family.exporter(recipe.imported).with_head(recipe.imported, head)
    arch = replace(arch, source_layers=source[0], source_vocab_size=source[1])
    recipe = recipe.model_copy(update={"imported": arch})
    if epochs := recipe.task.epochs:
        recipe = recipe.changed("train", steps=math.ceil(epochs * rows / recipe.train.batch_size))
    if "warmup_steps" not in recipe.train.model_fields_set:
        warmup = run.recipe().train.warmup_steps if run.has_trained else recipe.train.steps // 10
        recipe = recipe.changed("train", warmup_steps=warmup)
    return recipe, data


def differs_from_shards(recipe: Recipe, run: RunFolder) -> bool:
    """Whether its files give other rows than the run has stored, as far as that can be told."""
    with suppress(InputError), scratch.folder() as folder:
        _, labels, splits = read(recipe, Display(quiet=True))
        again = _encode(recipe, labels, splits).write(f"{folder}/tokenizer", f"{folder}/shards")
        return again.digest != Manifest.load(run.shards).digest
    return False


def _source_layers(recipe: Recipe) -> int:
    assert recipe.imported
    if recipe.task.name != "translate" or recipe.teacher or recipe.imported.head:
        return recipe.imported.source_layers
    wanted = recipe.task.source_layers
    return recipe.family.source_layers if wanted is None else wanted


def _encode(recipe: Recipe, labels: Labels, splits: dict[str, list[Example]]) -> TaskData:
    task, name, arch = recipe.task, str(recipe.tokenizer.path), recipe.imported
    assert arch
    draft, source = tokenizers.from_path(name), None
    if recipe.teacher:
        start = read_config(name).get("decoder_start_token_id") if task.name in WRITING else None
        tokenizer = layout.unchanged(draft, start)
    else:
        tagged = recipe.family.language_tags and task.name == "translate"
        tags = [f"<lang:{language}>" for language in task.languages if tagged]
        tokenizer = layout.for_task(draft, recipe.family.layout, task.name in WRITING, tags)
    if arch.source_layers != (recipe.imported_teacher or arch).source_layers:
        raise InputError("model.init and the teacher must have the same source encoder")
    if arch.source_layers:
        source = source_tokenizer(name)
    elif _source_layers(recipe):
        own = train_up_to([example.text for example in splits["train"]], task.source_vocab_size)
        source = layout.for_task(own, "doubled", True, []).pipeline
    encoder = encoder_for(arch, tokenizer, source, task, recipe.data.seq_len)
    rows, counts = {}, {}
    for split, examples in splits.items():
        rows[split] = [part.row for part in encoder.parts(examples, labels)]
        counts[split] = {"documents": len(examples), "cut": len(encoder.cut)}
    config = {"padding_side": "left"} if arch.relative else {}  # its classes read the last place
    if recipe.family.layout in ("segments", "doubled"):
        config = {"cls_token": tokenizer.roles["bos"], "sep_token": tokenizer.roles["eos"]}
    segments = arch.segment_types > 1 or arch.relative
    return TaskData(
        draft, tokenizer, source, rows, counts, splits["valid"], recipe.seed, segments, config
    )


def describe(manifest: Manifest, seq_len: int) -> str:
    train, valid = manifest.splits["train"], manifest.splits["valid"]
    return (
        f"{train['documents']:,} examples to train on ({train['rows']:,} sequences) and "
        f"{valid['documents']:,} to score on; {train['cut']:,} and {valid['cut']:,} of them "
        f"were cut to fit data.seq_len={seq_len}."
    )
