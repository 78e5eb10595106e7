"""One worker's training step and evaluation."""

import math
import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from data_prep import host, seeds
from data_prep.shards.manifest import Manifest
from training.data.batches import LocalBatch, batch_hash, make_local_batch
from training.data.order import Rows
from training.distributed.engine import Engine
from training.distributed.group import timeout_after
from training.distributed.precision import DTYPES, choose_compile, choose_precision
from training.events import Note
from training.job import TrainJob, WorkerContext
from training.kernels import machine
from training.kernels.linear import peak_flops
from training.models.transformer import Transformer
from training.parallel.mesh import Mesh, common_node_size
from training.parallel.split import Split
from training.perf import costs
from training.perf.layout import Layout
from training.perf.memory import Worker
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
        torch.backends.cuda.matmul.allow_tf32 = train.tf32
        self.manifest = Manifest.load(job.shards)
        self.precision = choose_precision(train.precision, device)
        self.mesh = Mesh(
            job.tensor_parallel,
            common_node_size(context.local_world_size, device),
            train.gather_within_node,
            timeout_after(job.hang_timeout),
        )
        layout = Layout(context.world_size, job.tensor_parallel, self.mesh.node_size)
        row_tokens = self.manifest.seq_len  # a row may hold several options
        kind = machine.kind(device)
        worker = Worker(
            job.arch, train, layout, kind, self.precision, row_tokens, job.objective, job.teacher
        )
        self.compiled = choose_compile(job, self.precision, device, self.note)
        dtype = DTYPES[self.precision]
        self.task = task_of(job, self.manifest.vocabulary, device, dtype, self.compiled)
        weights = torch.tensor(list(self.task.terms.values()), dtype=torch.float32)
        self._term_weights = self._to_device(weights)
        self.split = Split.of(train.batch_size, self.mesh.data_size, self._most_rows(worker))
        self._flops = costs.flops_per_token(job.arch, job.objective, job.seq_len, job.teacher)
        speed = torch.tensor(peak_flops(device, self.precision))
        self._peak_flops = float(self._all_reduce(self._to_device(speed)))
        self._rows = Rows(job.shards, self.manifest, job.noise, job.seed)
        self._valid_rows = Rows(job.shards, self.manifest, job.noise, job.seed)
        cached = _CACHED_TOKENS // (self.split.size * self.manifest.seq_len)
        self._held_out = lru_cache(cached)(self._read_held_out)
        self.engine = Engine(
            partial(
                Transformer, job.arch, self.compiled, worker.recomputed_layers, self.mesh.tensor
            ),
            worker,
            self.mesh,
            device,
            starts_frozen=job.frozen_steps > 0,
        )

    def utilisation(self, tokens_per_s: float) -> float:
        """The model's arithmetic, as a share of what the workers reach in bare multiplication."""
        return tokens_per_s * self._flops / self._peak_flops

    def note(self, text: str) -> None:
        if not self.context.rank:
            self.context.emit(Note(text))

    def _most_rows(self, worker: Worker) -> int:
        """The largest micro-batch that fits on every worker."""
        if worker.device == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
        else:
            total = host.memory() // self.context.local_world_size
        least = self._to_device(torch.tensor(worker.most_rows(total)))
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def local_batch(self, step: int) -> LocalBatch:
        """This worker's rows of a step's global batch."""
        size = self.job.train.batch_size
        first = (self.job.schedule.batch(step) - 1) * size
        positions = self.split.positions(size, self.mesh.data_rank)
        pin = self.device.type == "cuda"
        own = [first + row for part in positions for row in part]
        row_at = self._rows.train if len(own) == size else self._rows.train_only(own)
        return make_local_batch(
            lambda row: row_at(first + row), positions, self.split.size, self.task, pin
        )

    def step(
        self, step: int, batch: LocalBatch, signals: Callable[[], Sequence[bool]] = tuple
    ) -> Record:
        """Take one optimizer step, and return its metrics.

        `signals` is asked near the end of the step. Under that name, the result says for each one
        whether any worker has set it.
        """
        torch.manual_seed(seeds.derive(self.job.seed, "dropout", step, self.mesh.data_rank))
        own_totals = self._to_device(batch.totals)
        totals = self._all_reduce(own_totals, self.mesh.data)
        scales = self._term_weights / totals[:-3].clamp(min=1)  # [terms]
        sums = torch.zeros_like(scales)

        def loss(inputs: Inputs) -> Tensor:
            part = self._loss_sums(inputs | {"scales": scales})
            sums.add_(part.detach())
            return part.mul(scales).sum()

        def tally() -> Tensor:
            counted = torch.cat([sums.double(), own_totals.double()])
            if self.mesh.tensor.rank:  # the first worker of its group has the same
                counted.zero_()
            return torch.cat([counted, self._to_device(torch.tensor(signals()).double())])

        lr = self.job.schedule.learning_rate(step, self.job.train)
        losses = [partial(loss, inputs) for inputs in batch.micro_batches]
        norm, tallied = self.engine.update(losses, tally, lr, frozen=step <= self.job.frozen_steps)
        terms = len(sums)
        sums, counts, rest = tallied.tensor_split([terms, 2 * terms])
        tokens, high, low, *raised = map(int, rest.tolist())
        return {
            "step": step,
            **self._means(sums, counts),
            "lr": lr,
            "grad_norm": norm if math.isfinite(norm) else math.nan,
            "tokens": tokens,
            "batch": batch_hash([high, low]),
            "signals": list(map(bool, raised)),
        }

    def _means(self, sums: Tensor, counts: Tensor) -> Record:
        """The loss, and each of its terms unless it is the only one."""
        means = (sums.float() / counts.float().clamp(min=1)).tolist()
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
        split = Split.of(count, self.mesh.data_size, self.split.size)
        sums, all_totals = [], []
        self.engine.model.eval()
        for positions in split.positions(count, self.mesh.data_rank):
            (inputs,), totals = self._held_out(positions, split.size)
            sums.append(self._loss_sums(inputs | {"scales": self._term_weights}))
            all_totals.append(totals)
        self.engine.model.train()
        counts = self._to_device(torch.stack(all_totals).sum(0)[:-3])
        own = torch.stack([torch.stack(sums).sum(0).double(), counts.double()])
        means = self._means(*self._all_reduce(own, self.mesh.data).cpu())
        return {f"valid_{name}": mean for name, mean in means.items()}

    def _read_held_out(self, positions: range, size: int) -> LocalBatch:
        rows = self._valid_rows
        row_at = rows.valid if self.split.workers == 1 else rows.valid_only(positions)
        return make_local_batch(row_at, [positions], size, self.task, False)

    def _loss_sums(self, inputs: Inputs) -> Tensor:
        """Each term of the loss, summed over one micro-batch."""
        self.context.report_progress()
        inputs = {name: self._to_device(tensor) for name, tensor in inputs.items()}
        return self.engine(self.task.losses, inputs)

    def _to_device(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)  # else the host would wait

    def _all_reduce(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """The sum over a group, or else over all workers."""
        total = tensor.clone()
        dist.all_reduce(total, group=group)
        return total
