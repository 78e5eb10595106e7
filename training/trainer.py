"""One worker's training step and evaluation."""

import math
import os
from collections.abc import Iterator
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from data_prep import host, seeds
from data_prep.shards.manifest import Manifest
from training.data.batches import LocalBatch, batch_hash, make_local_batch
from training.data.order import Rows
from training.data.split import Split
from training.distributed.engine import Engine
from training.distributed.precision import DTYPES, choose_compile, choose_precision
from training.events import Note
from training.job import TrainJob, WorkerContext
from training.kernels.linear import peak_flops
from training.models.transformer import Transformer
from training.perf import costs, memory
from training.tasks.base import Inputs
from training.tasks.choosing import task_of
from training.trackers.base import Record

_CACHED_TOKENS = 1 << 22
"""A held-out sample of more tokens for each worker is read again for each evaluation."""


class Trainer:
    def __init__(self, job: TrainJob, context: WorkerContext, device: torch.device) -> None:
        self.job = job
        self.context = context
        self.device = device
        train = job.train
        if train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        self.manifest = Manifest.load(job.shards)
        self.precision = choose_precision(train.precision, device)
        self.task = task_of(job, self.manifest.vocabulary, device, DTYPES[self.precision])
        self._term_weights = torch.tensor(list(self.task.terms.values()), dtype=torch.float32)
        # Counts are added up between the hosts, so that no GPU is waited for.
        self._cpu_group = dist.new_group(backend="gloo") if device.type == "cuda" else None
        stage = memory.stage_of(train, context.world_size, self.precision, device.type)
        train = train.model_copy(update={"zero": stage})
        self.compiled = choose_compile(job, self.precision, device, self.note)
        self.split = Split.of(train.batch_size, context.world_size, self._most_rows())
        self._flops = costs.flops_per_token(job.arch, job.objective, job.seq_len, job.teacher)
        speed = torch.tensor(peak_flops(device, self.precision))
        self._peak_flops = float(self._all_reduce(speed))
        self._rows = Rows(job.shards, self.manifest, job.noise, job.seed)
        self._valid_rows = Rows(job.shards, self.manifest, job.noise, job.seed)
        cached = _CACHED_TOKENS // (self.split.size * self.manifest.seq_len)
        self._held_out = lru_cache(cached)(self._read_held_out)
        self.engine = Engine(
            lambda: Transformer(job.arch, self.compiled, train.activation_checkpointing),
            train,
            self.precision,
            self.split.accumulation,
            device,
            starts_frozen=job.frozen_steps > 0,
        )

    def utilisation(self, tokens_per_s: float) -> float:
        """The model's arithmetic, as a share of what the workers reach in bare multiplication."""
        return tokens_per_s * self._flops / self._peak_flops

    def note(self, text: str) -> None:
        if not self.context.rank:
            self.context.emit(Note(text))

    def _most_rows(self) -> int:
        """The largest micro-batch that fits on every worker."""
        job = self.job
        kind = self.device.type
        if kind == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
        else:
            total = host.memory() // self.context.local_world_size
        total -= memory.teacher_bytes(job.teacher, self.precision)
        tokens = self.manifest.seq_len  # of a row, which may hold several options
        most = memory.most_rows(job.arch, job.train, tokens, self.context.world_size, kind, total)
        least = torch.tensor(most)
        dist.all_reduce(least, dist.ReduceOp.MIN, self._cpu_group)
        return int(least)

    def local_batch(self, step: int) -> LocalBatch:
        """This worker's rows of a step's global batch."""
        size = self.job.train.batch_size
        first = (self.job.schedule.batch(step) - 1) * size
        positions = self.split.positions(size, self.context.rank)
        pin = self.device.type == "cuda"
        own = [first + row for part in positions for row in part]
        row_at = self._rows.train if len(own) == size else self._rows.train_only(own)
        return make_local_batch(
            lambda row: row_at(first + row), positions, self.split.size, self.task, pin
        )

    def step(self, step: int, batch: LocalBatch) -> Record:
        """Take one optimizer step, and return its metrics."""
        torch.manual_seed(seeds.derive(self.job.seed, "dropout", step, self.context.rank))
        totals = self._all_reduce(batch.totals)
        scales = self._to_device(self._term_weights / totals[:-3].clamp(min=1))  # [terms]
        sums = torch.zeros(len(scales), pin_memory=self.device.type == "cuda")

        def losses() -> Iterator[Tensor]:
            total = torch.zeros_like(scales)
            for inputs in batch.micro_batches:
                part = self._loss_sums(inputs | {"scales": scales})
                total += part.detach()
                sums.copy_(total, non_blocking=True)  # done when the engine has the norm
                yield part.mul(scales).sum()

        lr = self.job.schedule.learning_rate(step, self.job.train)
        norm = self.engine.update(losses(), lr, frozen=step <= self.job.frozen_steps)
        *_, tokens, high, low = totals.tolist()
        return {
            "step": step,
            **self._means(sums, totals),
            "lr": lr,
            "grad_norm": norm if math.isfinite(norm) else math.nan,
            "tokens": tokens,
            "batch": batch_hash([high, low]),
        }

    def _means(self, sums: Tensor, totals: Tensor) -> Record:
        """The loss over all workers, and each of its terms unless it is the only one."""
        means = (self._all_reduce(sums) / totals[:-3].clamp(min=1)).tolist()
        terms = dict(zip(self.task.terms, means, strict=True))
        loss = sum(weight * terms[name] for name, weight in self.task.terms.items())
        named = terms.items() if list(self.task.terms.values()) != [1] else ()
        return {"loss": loss} | {f"{name}_loss": mean for name, mean in named}

    @torch.no_grad()
    def evaluate(self) -> Record:
        """The losses on the held-out sample, if there is one."""
        count = min(self.job.train.eval_examples, self.manifest.splits["valid"]["rows"])
        if not count:
            return {}
        split = Split.of(count, self.context.world_size, self.split.size)
        sums, all_totals = [], []
        self.engine.model.eval()
        for positions in split.positions(count, self.context.rank):
            (inputs,), totals = self._held_out(positions, split.size)
            sums.append(self._loss_sums(inputs | {"scales": self._term_weights}))
            all_totals.append(totals)
        self.engine.model.train()
        totals = self._all_reduce(torch.stack(all_totals).sum(0))
        means = self._means(torch.stack(sums).sum(0).cpu(), totals)
        return {f"valid_{name}": mean for name, mean in means.items()}

    def _read_held_out(self, positions: range, size: int) -> LocalBatch:
        rows = self._valid_rows
        row_at = rows.valid if self.split.workers == 1 else rows.valid_only(positions)
        return make_local_batch(row_at, [positions], size, self.task, False)

    def anyone(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is set on any worker."""
        if self.context.world_size == 1:
            return list(flags)
        return self._all_reduce(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def _loss_sums(self, inputs: Inputs) -> Tensor:
        """Each term of the loss, summed over one micro-batch."""
        self.context.report_progress()
        inputs = {name: self._to_device(tensor) for name, tensor in inputs.items()}
        return self.engine(self.task.losses, inputs)

    def _to_device(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and self.device.type == "cuda":  # only a pinned one goes without waiting
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over all workers of a CPU tensor."""
        total = tensor.clone()
        dist.all_reduce(total, group=self._cpu_group)
        return total
