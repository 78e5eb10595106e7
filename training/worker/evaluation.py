"""What the workers measure between steps: the held-out loss, a task's scores, and benchmarks."""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from data_prep.tokenizer.decoder import Decoder
from training.data.loader import Loader
from training.data.order import Sample
from training.eval.benchmarks import ZERO_SHOT, Tally
from training.eval.questions import tally
from training.inference import likelihood
from training.job.best import OF_PART
from training.job.train_job import Question
from training.tasks.base import Arrays, tensors
from training.trackers.base import Record
from training.worker.trainer import Trainer


class Evaluator:
    """Each replica takes its share of the examples. Nothing that training reads is changed."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._job, self._mesh = trainer, trainer.job, trainer.mesh
        self._target_bytes = lru_cache(1)(self._count_target_bytes)

    @torch.no_grad()
    def evaluate(self, step: int) -> Record:
        loader = self._trainer.loader(step)
        model = self._trainer.model_at(step).eval()
        with model.validating():
            record = self._held_out(loader)
        if record and self._job.scoring:
            record |= self._score_task()
        for name, questions in self._job.benchmarks.items():
            scores = ZERO_SHOT[name].scores(self._answer(questions, loader))
            record[name] = scores.pop("accuracy")
            scores |= self._job.train.benchmarks[name].remarks
            record |= {f"{name}_{key}": value for key, value in scores.items()}
        model.train()
        return record

    def _held_out(self, loader: Loader) -> Record:
        """The figures of all held-out text, and of each of its parts if it has several."""
        samples = loader.samples
        if not samples:
            return {}
        own = torch.stack([self._sums(loader, sample) for sample in samples])
        sums = self._trainer.all_reduce(own, self._mesh.data.group).cpu()
        sizes = self._target_bytes(loader)
        weights = torch.tensor([sample.stands_for for sample in samples], dtype=torch.float64)
        weights /= weights.min()
        record = self._figures(torch.tensordot(weights, sums, 1), float(weights @ sizes))
        for sample, part, size in zip(samples, sums, sizes.tolist(), strict=True):
            if len(samples) > 1 and part[1].any():
                found = self._figures(part, size)
                fields = filter(found.__contains__, ("valid_loss", "bits_per_byte"))
                record |= {f"{field}{OF_PART}{sample.name}": found[field] for field in fields}
        return record

    def _sums(self, loader: Loader, sample: Sample) -> Tensor:
        """This replica's sum of each term of the loss, and its count of targets: [2, terms]."""
        trainer = self._trainer
        sums, totals = [], []
        for (inputs,), batch_totals in loader.held_out(sample, self._mesh.replica):
            sums.append(trainer.forward(trainer.task.losses, inputs | {"scales": trainer.weights}))
            totals.append(batch_totals)
        counts = trainer.to_device(torch.stack(totals).sum(0)[:-3])
        return torch.stack([torch.stack(sums).sum(0).double(), counts.double()])

    def _figures(self, sums: Tensor, target_bytes: float) -> Record:
        trainer, (losses, counts) = self._trainer, sums
        record = {f"valid_{name}": mean for name, mean in trainer.means(losses, counts).items()}
        if self._counts_bytes:
            nats = losses[list(trainer.task.terms).index("hard" if self._job.teacher else "token")]
            record["bits_per_byte"] = float(nats) / math.log(2) / max(target_bytes, 1)
        return record

    @property
    def _counts_bytes(self) -> bool:
        noise = self._job.noise
        return bool(self._job.tokenizer and noise and noise.loss == "causal_lm")

    def _count_target_bytes(self, loader: Loader) -> Tensor:
        """The bytes of text in all replicas' targets, for each held-out sample."""
        sizes = [0.0] * len(loader.samples)
        if self._counts_bytes:
            of_id = Decoder.load(str(self._job.tokenizer)).bytes
            for number, sample in enumerate(loader.samples):
                for (inputs,), _ in loader.held_out(sample, self._mesh.replica):
                    sizes[number] += int(of_id[inputs["targets"].tolist()].sum())
            sizes = self._summed(sizes)
        return torch.tensor(sizes, dtype=torch.float64)

    @cached_property
    def _score_task(self) -> Callable[[], Record]:
        from training.worker.task_scorer import task_scorer  # pretraining needs none of its imports

        return task_scorer(self._trainer)

    def _answer(self, questions: list[Question], loader: Loader) -> Tally:
        trainer, mesh = self._trainer, self._mesh
        kind = self._job.objective.loss, self._job.arch

        def batches_of(some: list[Question]) -> list[Arrays]:
            texts = [option for question in some for option in question.options]
            return list(likelihood.batches(texts, loader.manifest.vocabulary, *kind))

        def run(batch: Arrays) -> Tensor:
            return trainer.forward(likelihood.score, tensors(batch, torch.device("cpu")))

        # Workers that share experts must have equally many tokens, so they take the same questions.
        rank, size, group = mesh.of_experts.data
        own = questions[rank::size]
        batches = batches_of(own)
        # ZeRO gathers weights in each forward pass, so all replicas must make equally many.
        most = trainer.all_reduce(torch.tensor(len(batches)), op=dist.ReduceOp.MAX)
        for filler in batches_of(questions[:1])[:1] * (int(most) - len(batches)):
            run(filler)
        counts = torch.tensor(tally(own, batches, run), dtype=torch.float64)
        return Tally(*trainer.all_reduce(counts, group).tolist())

    def _summed(self, values: Any) -> list[float]:
        own = torch.tensor(values, dtype=torch.float64)
        return self._trainer.all_reduce(own, self._mesh.data.group).tolist()
