"""A fine-tuned model's predictions, through our own model code."""

import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from data_prep.errors import InputError
from data_prep.tasks import layout
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.rows import Encoder, Part
from data_prep.tasks.settings import SEQ_LEN, WRITING, TaskSettings
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.folder import Fitted
from training.export.huggingface import TASK
from training.export.importing import load_quietly, read_config, read_model
from training.export.locate import located
from training.inference import load as loading
from training.inference.encoding import encoder_for, source_tokenizer
from training.models.transformer import Transformer
from training.tasks.base import masks, padded, picked, tensors
from training.tasks.finetune import Labelling, finetuning_task

Prediction = dict[str, Any]
"""The `prediction` itself, and what else is worth knowing of it."""

_BATCH_TOKENS = {"cpu": 4096, "cuda": 32768}
_BATCH_BEAMS = 128


@dataclass
class Predictor:
    model: Transformer
    head: Head
    tokenizer: Fitted
    encoder: Encoder
    search: Any
    """A `GenerationConfig`, for a task that writes."""

    @classmethod
    def load(cls, name: str, task: TaskSettings, seq_len: int | None) -> "Predictor":
        """What `task` and `seq_len` leave open is as the model was trained."""
        (family, arch), wanted = read_model(name), str(task.name)
        head = arch.head or Head(task=wanted)
        writes = wanted in WRITING and arch.decoder_layers and not arch.outputs
        if not (writes or (arch.head and head.task == wanted)):
            known = f"is fine-tuned for {head.task}" if arch.head else "is not fine-tuned"
            raise InputError(f"{name} {known}. Use `lacuna finetune {wanted}` on it first.")
        stored = dict(read_config(name).get(TASK, {}).get("settings", {}))
        usual = {"summarize": 1024, "qa": SEQ_LEN["qa"]}.get(wanted, 512)
        seq_len = seq_len or stored.get("seq_len") or min(usual, arch.positions)
        if seq_len > arch.positions:
            raise InputError(f"data.seq_len is above the model's {arch.positions} positions")
        stored.pop("seq_len", None)
        settings = TaskSettings.model_validate(stored | task.model_dump(exclude_unset=True))
        if task.unanswerable is not None:
            head = replace(head, unanswerable=task.unanswerable)
        tokenizer = layout.unchanged(tokenizers.from_path(located(name)))
        source = source_tokenizer(name) if arch.source_layers else None
        encoder = encoder_for(arch, tokenizer, source, settings, seq_len)
        search = _search(name, task, encoder.target_len) if writes else None
        return cls(loading.model_of(name, family, arch), head, tokenizer, encoder, search)

    @property
    def _device(self) -> torch.device:
        return self.model.weights["tokens"].device

    def predict(
        self, examples: Sequence[Example], progress: Callable[[int, int], None] = lambda *_: None
    ) -> list[Prediction]:
        parts = list(self.encoder.parts(examples, None))
        outputs: dict[int, Any] = {}
        for batch in self._batches(parts):
            work = self._write if self.search else self._logits
            outputs |= zip(batch, work([parts[index] for index in batch]), strict=True)
            progress(len(outputs), len(parts))
        decide = self._text if self.search else getattr(self, f"_{self.head.task}")
        predictions = []
        for number, group in groupby(enumerate(parts), lambda pair: pair[1].example):
            own = [(part, outputs[index]) for index, part in group]
            predictions.append(decide(examples[number], own))
        return predictions

    def _batches(self, parts: list[Part]) -> Iterator[list[int]]:
        """Rows of about one length together, the longest first. Prompts must have just one."""
        lengths = [len(part.row["original"]) for part in parts]
        order = sorted(range(len(parts)), key=lambda index: -lengths[index])
        prompts = self.search and not self.model.arch.encoder_layers
        for _, group in groupby(order, lambda index: prompts and lengths[index]):
            waiting, start = list(group), 0
            while start < len(waiting):
                size = max(1, _BATCH_TOKENS[self._device.type] // max(1, lengths[waiting[start]]))
                if self.search:
                    size = min(size, max(1, _BATCH_BEAMS // (self.search.num_beams or 1)))
                yield waiting[start : (start := start + size)]

    @torch.no_grad()
    def _logits(self, parts: list[Part]) -> list[np.ndarray]:
        task = finetuning_task(self.model.arch, self.tokenizer.vocabulary, self.encoder.seq_len)
        assert isinstance(task, Labelling)
        rows = [{"target": np.zeros(0, int)} | part.row for part in parts]
        inputs = tensors(task.collate(rows, len(rows)).arrays, self._device)
        states = picked(task.states(self.model, inputs), inputs["places"])
        logits = task.logits(self.model, states, inputs).cpu().numpy()
        if self.head.task == "tag":
            return np.split(logits, np.cumsum([len(row["places"]) for row in rows])[:-1])
        if self.head.task == "qa":
            return list(logits.reshape(2, len(rows), -1).swapaxes(0, 1))  # each [2, length]
        return list(logits)

    def _write(self, parts: list[Part]) -> list[list[int]]:
        from training.inference import decode

        sources = [part.row["original"] for part in parts]
        shape = len(sources), max(map(len, sources))
        arrays = {"ids": padded(sources, *shape, 0)} | masks(sources, *shape, "mask")
        inputs = tensors(arrays, self._device)
        return decode.write(self.model, inputs["ids"], inputs.get("mask"), self.search)

    def _text(self, _: Example, own: list[tuple[Part, list[int]]]) -> Prediction:
        return {"prediction": self.tokenizer.pipeline.decode(own[0][1]).strip()}

    def _classify(self, _: Example, own: list[tuple[Part, np.ndarray]]) -> Prediction:
        labels, logits = self.head.labels, torch.from_numpy(own[0][1])
        if self.head.kind == "regression":
            return {"prediction": logits.squeeze().tolist()}
        multi = self.head.kind == "multi"
        odds = dict(
            zip(labels, (logits.sigmoid() if multi else logits.softmax(0)).tolist(), strict=True)
        )
        chosen = [name for name in labels if odds[name] > 0.5] if multi else labels[logits.argmax()]
        return {"prediction": chosen, "probabilities": {k: round(p, 6) for k, p in odds.items()}}

    def _tag(self, example: Example, own: list[tuple[Part, np.ndarray]]) -> Prediction:
        tags = [self.head.labels[index] for _, logits in own for index in logits.argmax(1)]
        return {"prediction": tags, "words": example.words}

    def _choice(self, example: Example, own: list[tuple[Part, np.ndarray]]) -> Prediction:
        index = int(own[0][1].argmax())
        letter = string.ascii_uppercase[index : index + 1] or str(index)
        key = example.keys[index] if example.keys else letter
        return {"prediction": key, "index": index, "option": example.options[index]}

    def _qa(self, example: Example, own: list[tuple[Part, np.ndarray]]) -> Prediction:
        """The best span of all windows, unless every window would rather point at nothing."""
        best, span = -np.inf, (0, 0)
        for part, logits in own:
            if count := len(part.offsets):
                starts, ends = logits[:, part.start : part.start + count]
                longer = np.arange(count) - np.arange(count)[:, None]  # [start, end]
                allowed = (longer >= 0) & (longer < self.encoder.task.answer_len)
                sums = np.where(allowed, starts[:, None] + ends, -np.inf)
                first, last = divmod(int(sums.argmax()), count)
                if sums[first, last] > best:
                    best, span = sums[first, last], (part.offsets[first][0], part.offsets[last][1])
        nothing = min(logits[:, self.encoder.null_place(part.row)].sum() for part, logits in own)
        answer = (
            "" if self.head.unanswerable and nothing > best else example.text[slice(*span)].strip()
        )
        return {
            "prediction": answer,
            "start": example.text.find(answer, span[0]) if answer else None,
        }


def _search(name: str, task: TaskSettings, target_len: int) -> Any:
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
