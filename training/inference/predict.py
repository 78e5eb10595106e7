"""A fine-tuned model's predictions, through our own model code."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from data_prep.errors import InputError
from data_prep.objectives.base import Row
from data_prep.tasks import layout, registry
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.rows import Encoder
from data_prep.tasks.settings import TaskSettings
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.folder import Fitted
from training.export.huggingface import TASK
from training.export.importing import load_quietly, read_config, read_model
from training.export.locate import located
from training.inference.encoding import encoder_for, source_tokenizer
from training.inference.load import check_length, device_of, load_model
from training.models.transformer import Transformer
from training.tasks.base import at_positions, ids_and_mask, tensors
from training.tasks.finetune import Outputs, Prediction
from training.tasks.labelling import Labelling
from training.tasks.registry import TASKS

_BATCH_TOKENS = {"cpu": 4096, "cuda": 32768}
_BATCH_BEAMS = 128


@dataclass
class Predictor:
    model: Transformer
    head: Head
    tokenizer: Fitted
    encoder: Encoder
    search: Any
    """A `GenerationConfig` if the task writes text, and None otherwise."""

    @classmethod
    def load(cls, name: str, task: TaskSettings, seq_len: int | None) -> "Predictor":
        """What `task` and `seq_len` leave open is as the model was trained."""
        family, arch = read_model(name)
        wanted = str(task.name)
        writes = registry.TASKS[wanted].writes and arch.decoder_layers and not arch.outputs
        if not (writes or (arch.head and arch.head.task == wanted)):
            known = f"is fine-tuned for {arch.head.task}" if arch.head else "is not fine-tuned"
            raise InputError(f"{name} {known}. Use `lacuna finetune {wanted}` on it first.")
        head = replace(arch.head or Head(task=wanted), task=wanted)
        if task.unanswerable is not None:
            head = replace(head, unanswerable=task.unanswerable)

        config = read_config(name)
        stored = dict(config.get(TASK, {}).get("settings", {}))
        trained_len = stored.pop("seq_len", None)
        seq_len = seq_len or trained_len or min(TASKS[wanted].scoring_len, arch.positions)
        check_length(seq_len, arch)
        settings = TaskSettings.model_validate(stored | task.model_dump(exclude_unset=True))
        draft = tokenizers.from_path(located(name))
        tokenizer = layout.unchanged(draft, config.get("decoder_start_token_id"))
        source = source_tokenizer(name) if arch.source_layers else None
        encoder = encoder_for(arch, tokenizer, source, settings, seq_len)
        search = _search(name, task, encoder.target_len) if writes else None
        return cls(load_model(name, family, arch), head, tokenizer, encoder, search)

    def predict(
        self, examples: Sequence[Example], progress: Callable[[int, int], None] = lambda *_: None
    ) -> list[Prediction]:
        """One for each example, in order. `progress` is told the rows done and their total."""
        parts = list(self.encoder.parts(examples, None))
        compute = self._texts if self.search else self._logits
        by_row: dict[int, Any] = {}
        for batch in self._batches([len(part.row["original"]) for part in parts]):
            by_row |= zip(batch, compute([parts[index].row for index in batch]), strict=True)
            progress(len(by_row), len(parts))
        by_example: list[Outputs] = [[] for _ in examples]
        for index, part in enumerate(parts):
            by_example[part.example].append((part, by_row[index]))
        predict = TASKS[self.head.task].predict
        pairs = zip(examples, by_example, strict=True)
        return [predict(example, outputs, self.head, self.encoder) for example, outputs in pairs]

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """The indexes of rows of similar length, longest first. Prompts must be equally long."""
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        are_prompts = self.search and not self.model.arch.encoder_layers
        tokens = _BATCH_TOKENS[device_of(self.model).type]
        for _, group in groupby(order, lambda index: lengths[index] if are_prompts else 0):
            waiting = list(group)
            while waiting:
                size = max(1, tokens // max(1, lengths[waiting[0]]))
                if self.search:
                    size = min(size, max(1, _BATCH_BEAMS // (self.search.num_beams or 1)))
                yield waiting[:size]
                del waiting[:size]

    @torch.no_grad()
    def _logits(self, rows: list[Row]) -> list[np.ndarray]:
        model = self.model
        task = TASKS[self.head.task].loss(
            model.arch, self.tokenizer.vocabulary, self.encoder.seq_len
        )
        assert isinstance(task, Labelling)
        inputs = tensors(task.arrays(rows, len(rows)), device_of(model))
        states = at_positions(task.states(model, inputs), inputs)
        return task.by_row(task.logits(model, states, inputs).cpu().numpy(), rows)

    def _texts(self, rows: list[Row]) -> list[str]:
        from training.inference import decode  # it loads the generation code of `transformers`

        sources = [row["original"] for row in rows]
        arrays = ids_and_mask(sources, len(sources), max(map(len, sources)), 0)
        inputs = tensors(arrays, device_of(self.model))
        written = decode.write(self.model, inputs["ids"], inputs.get("mask"), self.search)
        return [self.tokenizer.pipeline.decode(ids).strip() for ids in written]


def _search(name: str, task: TaskSettings, target_len: int) -> Any:
    """The model's own `GenerationConfig`, with the keys of `task` that the user gave."""

    def load(hf: Any, folder: str) -> Any:
        try:
            return hf.GenerationConfig.from_pretrained(folder)
        except OSError:
            return hf.GenerationConfig.from_model_config(hf.AutoConfig.from_pretrained(folder))

    search = load_quietly(name, load)
    given = {"num_beams": task.beams, "no_repeat_ngram_size": task.no_repeat, "do_sample": False}
    if "target_len" in task.model_fields_set or not (search.max_new_tokens or search.max_length):
        given["max_new_tokens"] = target_len
    if search.pad_token_id is None:
        given["pad_token_id"] = search.eos_token_id
    search.update(**{key: value for key, value in given.items() if value is not None})
    return search
