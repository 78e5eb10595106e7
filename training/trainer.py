"""One worker's training step and evaluation."""

import math
import os
from collections.abc import Iterator
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from data_prep import host, seeds
from data_prep.manifest import Manifest
from training import costs, memory
from training.batches import Share, batch_hash, make_share
from training.engine import Engine
from training.job import Job, Place
from training.kernels.linear import peak_flops
from training.metrics import Record
from training.models.transformer import Transformer
from training.order import Rows
from training.precision import choose_compile, choose_precision
from training.split import Split
from training.tasks.base import Inputs
from training.tasks.pretrain import pretraining_task


class Trainer:
    def __init__(self, job: Job, place: Place, device: torch.device) -> None:
        self.job, self.place, self.device = job, place, device
        train = job.train
        if train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        self.manifest = Manifest.load(job.shards)
        self.task = pretraining_task(job.arch, job.objective, self.manifest.vocabulary, job.seq_len)
        self.precision = choose_precision(train.precision, device)
        stage = memory.stage_of(train, place.workers, self.precision)
        train = train.model_copy(update={"zero": stage})
        self.compiled = choose_compile(job, self.precision, device, self.note)
        self.split = Split.of(train.batch_size, place.workers, self._most_rows())
        self._flops = costs.flops_per_token(job.arch, job.objective, job.seq_len)
        speed = torch.tensor(peak_flops(device, self.precision))
        self._peak_flops = float(self._over_workers(speed))
        self._rows = Rows(job.shards, self.manifest, job.objective, job.seed)
        self.engine = Engine(
            lambda: Transformer(job.arch, self.compiled, train.activation_checkpointing),
            train,
            self.precision,
            self.split.accumulation,
            device,
        )

    def utilisation(self, tokens_per_s: float) -> float:
        """The model's arithmetic, as a share of what the workers reach in bare multiplication."""
        return tokens_per_s * self._flops / self._peak_flops

    def note(self, text: str) -> None:
        if not self.place.rank:
            self.place.emit({"note": text})

    def _most_rows(self) -> int:
        job, kind = self.job, self.device.type
        if kind == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
        else:
            total = host.memory() // self.place.local_workers
        rows = memory.most_rows(job.arch, job.train, job.seq_len, self.place.workers, kind, total)
        least = torch.tensor(rows, device=self.device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def share(self, step: int) -> Share:
        size = self.job.train.batch_size
        first = (self.job.schedule.batch(step) - 1) * size
        places = self.split.places(size, self.place.rank)
        pin = self.device.type == "cuda"
        return make_share(
            lambda place: self._rows.train(first + place), places, self.split.size, self.task, pin
        )

    def step(self, step: int, share: Share) -> Record:
        torch.manual_seed(seeds.derive(self.job.seed, "dropout", step, self.place.rank))
        tally = self._over_workers(share.tally)
        counts = tally[:-3].clamp(min=1)  # [terms]
        means = torch.zeros(len(counts), device=self.device)

        def losses() -> Iterator[Tensor]:
            for inputs in share.micro_batches:
                part = self._sums(inputs) / counts
                means.add_(part.detach())
                yield part.sum()

        lr = self.job.schedule.learning_rate(step, self.job.train)
        norm = self.engine.update(losses(), lr)
        terms = self._over_workers(means).tolist()
        *_, tokens, high, low = tally.tolist()
        named = zip(self.task.terms, terms, strict=True) if len(terms) > 1 else ()
        return {
            "step": step,
            "loss": sum(terms),
            **{f"{name}_loss": term for name, term in named},
            "lr": lr,
            "grad_norm": norm if math.isfinite(norm) else math.nan,
            "tokens": tokens,
            "batch": batch_hash([high, low]),
        }

    @cached_property
    def _held_out(self) -> Share | None:
        count = min(self.job.train.eval_examples, self.manifest.splits["valid"]["rows"])
        if not count:
            return None
        rows = Rows(self.job.shards, self.manifest, self.job.objective, self.job.seed)
        split = Split.of(count, self.place.workers, self.split.size)
        places = split.places(count, self.place.rank)
        return make_share(rows.valid, places, split.size, self.task, False)

    @torch.no_grad()
    def evaluate(self) -> float | None:
        if (share := self._held_out) is None:
            return None
        self.engine.model.eval()
        sums = torch.stack([self._sums(inputs) for inputs in share.micro_batches]).sum(0)
        self.engine.model.train()
        counts = self._over_workers(share.tally)[:-3].clamp(min=1)
        return float((self._over_workers(sums) / counts).sum())

    def anyone(self, *wishes: bool) -> list[bool]:
        """For each wish, whether any worker has it."""
        if self.place.workers == 1:
            return list(wishes)
        return self._over_workers(torch.tensor(wishes, dtype=torch.int32)).bool().tolist()

    def _sums(self, inputs: Inputs) -> Tensor:
        self.place.pulse()
        moved = {name: t.to(self.device, non_blocking=True) for name, t in inputs.items()}
        return self.engine(self.task.losses, moved)

    def _over_workers(self, tensor: Tensor) -> Tensor:
        total = tensor.to(self.device, copy=True, non_blocking=True)
        dist.all_reduce(total)
        return total
