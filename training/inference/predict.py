"""A fine-tuned model's predictions and any model's vectors, through our own model code."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from data_prep.errors import InputError
from data_prep.objectives.base import Row
from data_prep.tasks import layout
from data_prep.tasks.base import EMBED, TASKS, Example, Head
from data_prep.tasks.rows import Encoder
from data_prep.tasks.settings import TaskSettings
from data_prep.tokenizer import folder as tokenizers
from training.export import importing
from training.export.huggingface import TASK
from training.export.locate import located
from training.export.sentences import Embedder, read_cutting
from training.inference.load import (
    OnModel,
    Spread,
    Update,
    batch_size,
    check_length,
    load_model,
    read_search,
)
from training.model.architecture import Architecture
from training.model.stack import Transformer
from training.tasks.base import at_positions, tensors
from training.tasks.finetune import labelling_of
from training.tasks.labelling import Labelling, Prediction

_BATCH_TOKENS = 4096
_BATCH_BEAMS = 128
_USUAL_LENGTH = 512


@dataclass
class Predictor:
    arch: Architecture
    head: Head
    encoder: Encoder
    search: Any
    """A `GenerationConfig` if the task writes text, and None otherwise."""
    compute: Callable[[list[Row]], list[Any]]
    """Gives each row's [positions, outputs], or the ids that the model writes for it."""
    spread: Spread = map

    @classmethod
    def load(
        cls, name: str, task: TaskSettings, seq_len: int | None, spread: Spread = map
    ) -> "Predictor":
        """What `task` and `seq_len` leave open is as the model was trained."""
        family, arch = importing.read_own(name)
        wanted = str(task.name)
        writes = TASKS[wanted].writes and arch.decoder_layers and not arch.outputs
        if not (writes or (arch.head and arch.head.task == wanted)):
            known = f"is fine-tuned for {arch.head.task}" if arch.head else "is not fine-tuned"
            raise InputError(f"{name} {known}. Use `lacuna finetune {wanted}` on it first.")
        head = replace(arch.head or Head(task=wanted), task=wanted)
        if task.unanswerable is not None:
            head = replace(head, unanswerable=task.unanswerable)

        config = importing.read_config(name)
        stored = dict(config.get(TASK, {}).get("settings", {}))
        trained_len = stored.pop("seq_len", None)
        seq_len = seq_len or trained_len or min(TASKS[wanted].scoring_len, arch.length)
        check_length(seq_len, arch)
        settings = TaskSettings.model_validate(stored | task.model_dump(exclude_unset=True))
        draft = tokenizers.from_path(located(name))
        tokenizer = layout.unchanged(draft, config.get("decoder_start_token_id"))
        source = None
        if arch.source_layers:
            source = Tokenizer.from_file(importing.read_file(name, tokenizers.SOURCE))
        encoder = Encoder(arch, tokenizer, source, settings, seq_len)
        search = _search(name, task, encoder.target_len) if writes else None
        compute = OnModel(load_model(name, family, arch), computation(arch, encoder, search))
        return cls(arch, head, encoder, search, compute, spread)

    @property
    def labelling(self) -> Labelling:
        arch = replace(self.arch, head=self.head)
        return labelling_of(arch, self.encoder.vocabulary, self.encoder.seq_len)

    @property
    def cut(self) -> Collection[object]:
        """Those of the last examples that lost tokens."""
        return self.encoder.cut

    def predict(self, examples: Sequence[Example], show: Update | None = None) -> list[Prediction]:
        """One for each example, in order."""
        parts = list(self.encoder.parts(examples, None))
        found = self.outputs([part.row for part in parts], show)
        if self.search:
            return [{"prediction": text} for text in found]
        task = self.labelling
        by_example = groupby(zip(parts, found, strict=True), lambda pair: pair[0].example)
        return [task.predict(examples[n], list(own), self.encoder) for n, own in by_example]

    def outputs(self, rows: Sequence[Row], show: Update | None = None) -> list[Any]:
        """For each row, the head's [positions, outputs] or the text that the model writes."""
        batches = list(self._batches([len(row["original"]) for row in rows]))
        results = self.spread(self.compute, ([rows[n] for n in batch] for batch in batches))
        by_row: dict[int, Any] = {}
        for batch, found in zip(batches, results, strict=True):
            if self.search:
                found = [self.encoder.tokenizer.pipeline.decode(ids).strip() for ids in found]
            by_row |= zip(batch, found, strict=True)
            if show:
                show(len(by_row), len(rows), f"{len(by_row):,}/{len(rows):,} sequences")
        return [by_row[index] for index in range(len(rows))]

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """The indexes of rows of similar length, longest first. Prompts must be equally long."""
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        are_prompts = self.search and not self.arch.encoder_layers
        tokens = batch_size(_BATCH_TOKENS)
        for _, group in groupby(order, lambda index: lengths[index] if are_prompts else 0):
            waiting = list(group)
            while waiting:
                size = max(1, tokens // max(1, lengths[waiting[0]]))
                if self.search:
                    size = min(size, max(1, _BATCH_BEAMS // (self.search.num_beams or 1)))
                yield waiting[:size]
                del waiting[:size]


def load_embedder(name: str, seq_len: int | None, spread: Spread) -> tuple[Predictor, Embedder]:
    """The predictor pools as sentence-transformers would: by the model's files, or by the mean."""
    family, arch, own = importing.read_embedder(name)
    assert arch.head
    length, side = own.length, own.truncation_side
    if not length:  # it is no model of that library
        length, side = importing.load_quietly(name, read_cutting)
        length = min(length, _USUAL_LENGTH, arch.length)
    seq_len = seq_len or min(length, arch.positions)
    check_length(seq_len, arch)
    tokenizer = layout.unchanged(tokenizers.from_path(located(name)))
    own.set_case(tokenizer.pipeline)
    settings = TaskSettings.model_validate({"name": EMBED})
    encoder = Encoder(arch, tokenizer, None, settings, seq_len)
    encoder.cuts_start = side == "left"
    compute = OnModel(load_model(name, family, arch), computation(arch, encoder, None))
    return Predictor(arch, arch.head, encoder, None, compute, spread), own


def classified(name: str, seq_len: int, examples: Sequence[Example]) -> np.ndarray:
    """A classifier's [examples, labels] probabilities or numbers; a tagger's tag for each word."""
    head = importing.read_model(name)[1].head
    assert head
    predictor = Predictor.load(name, TaskSettings.model_validate({"name": head.task}), seq_len)
    found = predictor.predict(examples)
    if head.task == "tag":
        return np.concatenate([each["prediction"] for each in found])
    if head.kind == "regression":
        return np.array([each["prediction"] for each in found]).reshape(len(found), -1)
    return np.array([list(each["probabilities"].values()) for each in found])


def computation(arch: Architecture, encoder: Encoder, search: Any) -> Callable[..., Any]:
    """A `Predictor`'s `compute`, as a function of any model of this architecture and the rows."""
    if search:
        from training.inference import decode  # it loads the generation code of `transformers`

        return partial(decode.write, search)
    return partial(_label, labelling_of(arch, encoder.vocabulary, encoder.seq_len))


def _label(task: Labelling, model: Transformer, rows: list[Row]) -> list[np.ndarray]:
    inputs = tensors(task.arrays(rows, len(rows)), model.device)
    states = at_positions(task.states(model, inputs), inputs)
    return task.by_row(task.outputs(model, states).cpu().numpy(), rows)


def _search(name: str, task: TaskSettings, target_len: int) -> Any:
    """The model's own `GenerationConfig`, with the keys of `task` that the user gave."""
    search = read_search(name)
    given = {"num_beams": task.beams, "no_repeat_ngram_size": task.no_repeat, "do_sample": False}
    if "target_len" in task.model_fields_set or not (search.max_new_tokens or search.max_length):
        given["max_new_tokens"] = target_len
    if search.pad_token_id is None:
        given["pad_token_id"] = search.eos_token_id
    search.update(**{key: value for key, value in given.items() if value is not None})
    return search
