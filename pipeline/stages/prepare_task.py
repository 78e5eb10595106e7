"""The preparing stage of a task: its examples are encoded, labelled by a teacher, and stored."""

from dataclasses import replace

from data_prep.io import storage
from data_prep.shards.manifest import Manifest
from data_prep.task_files.splits import Splits
from data_prep.tasks import storing
from data_prep.tasks.base import Example
from data_prep.tasks.chat import ChatEncoder, Encoded
from data_prep.tasks.labels import Labels
from data_prep.tasks.rows import Encoder
from data_prep.tasks.storing import TEACHER, Split
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.folder import Draft
from pipeline import display
from pipeline.launch import ray_workers
from pipeline.recipe.schema import Recipe
from pipeline.resolve.task import TaskInput
from pipeline.run.folder import RunFolder


def encode(given: TaskInput) -> tuple[Split, Split]:
    """Each split's examples as rows. Nothing is written, since an example may still be refused."""
    splits, _, encoder = given
    if isinstance(encoder, ChatEncoder):
        train, valid = map(encoder.encode, (splits.train, splits.valid))
        encoder.check(train, "data.train")
        display.note(encoder.describe(train))
        return _packed(encoder, train), _packed(encoder, valid)

    def encoded(examples: list[Example]) -> Split:
        parts = list(encoder.parts(examples, Labels(splits.head)))
        if parts:
            display.note(encoder.describe(parts[0].row, examples))
        unlabelled = [part.row for part in parts if examples[part.example].label is None]
        return Split(examples, [part.row for part in parts], unlabelled, {"cut": len(encoder.cut)})

    return encoded(splits.train), encoded(splits.valid)


def _packed(encoder: ChatEncoder, encoded: Encoded) -> Split:
    return Split(encoded.examples, encoder.rows(encoded.conversations), [], encoded.counts)


def store(recipe: Recipe, run: RunFolder, given: TaskInput, train: Split, valid: Split) -> None:
    """Have the teacher label the rows, if there is one, and write the tokenizer and the shards."""
    splits, draft, encoder = given
    fitted = encoder.tokenizer
    if isinstance(encoder, ChatEncoder):
        template = draft.chat_template
        tokenizers.write(draft, fitted, False, run.tokenizer, "task", chat_template=template)
    else:
        _teach(recipe, splits, encoder, train, valid)
        _store_tokenizer(recipe, run, draft, encoder)
    run.manifest = storing.write(run.shards, train, valid, fitted.vocabulary, recipe.data_seed)


def _store_tokenizer(recipe: Recipe, run: RunFolder, draft: Draft, encoder: Encoder) -> None:
    arch, fitted = recipe.architecture(), encoder.tokenizer
    config = {"padding_side": "left"} if arch.relative else {}  # its classes read the last position
    if recipe.family.layout in ("segments", "doubled"):
        config = {"cls_token": fitted.roles["bos"], "sep_token": fitted.roles["eos"]}
    tokenizers.store(draft, fitted, arch.takes_segments, run.tokenizer, "task", **config)
    if encoder.source:
        storage.write(storage.join(run.tokenizer, tokenizers.SOURCE), encoder.source.to_str())


def _teach(recipe: Recipe, splits: Splits, encoder: Encoder, train: Split, valid: Split) -> None:
    """Give the unlabelled rows their targets, and all rows the outputs that every pass needs."""
    arch, settings = recipe.imported_teacher, recipe.distill
    if not arch:
        return
    stores_outputs = bool(arch.outputs and settings.soft and not settings.compares_states)
    if not (stores_outputs or recipe.data.unlabelled):
        return
    from training.inference.predict import Predictor, load_embedder  # they load torch
    from training.tasks.labelling import as_bits

    unlabelled = train.unlabelled + valid.unlabelled
    rows = train.rows + valid.rows if stores_outputs else unlabelled
    name, work = str(recipe.teacher), 2 * arch.active_parameters * train.counts["tokens"]
    with ray_workers.spreading(recipe.cluster, work) as spread, display.bar("Teacher") as update:
        if arch.embeds:
            teacher, _ = load_embedder(name, recipe.data.seq_len, spread)
        else:
            teacher = Predictor.load(name, recipe.task, recipe.data.seq_len, spread)
        found = teacher.outputs(rows, update)
    if teacher.search:
        for row, text in zip(rows, encoder.layout.encode(found), strict=True):
            row["target"] = encoder.target(text.ids)
        return
    task, lacks_target = replace(teacher, head=splits.head).labelling, set(map(id, unlabelled))
    for row, outputs in zip(rows, found, strict=True):
        if id(row) in lacks_target:
            row["target"] = task.target_of(outputs)
        if stores_outputs:
            row[TEACHER] = as_bits(outputs)


def describe(manifest: Manifest, seq_len: int) -> str:
    """One sentence with the counts of a task's shards."""
    train, valid = manifest.splits["train"], manifest.splits["valid"]
    return (
        f"{train['documents']:,} examples to train on ({train['rows']:,} sequences) and "
        f"{valid['documents']:,} to score on; {train['cut']:,} and {valid['cut']:,} of them "
        f"were cut to fit data.seq_len={seq_len}."
    )
