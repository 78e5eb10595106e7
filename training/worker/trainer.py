"""One worker's training step."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from data_prep import host, seeds
from data_prep.shards.manifest import Manifest
from training.checkpoint import imported
from training.data.loader import Loader, LocalBatch, batch_hash
from training.data.logits import StoredLogits
from training.distributed.engine import Engine
from training.distributed.group import timeout_after
from training.distributed.precision import DTYPES, choose_compile, choose_precision
from training.job.events import Note
from training.job.train_job import Phase, TrainJob, WorkerContext
from training.kernels import machine
from training.kernels.dropout import seed_dropout
from training.kernels.linear import peak_flops
from training.kernels.sampled_softmax import Sample, sample_at
from training.model.aids import Aids
from training.model.making import builder
from training.parallel.mesh import Mesh, common_node_size
from training.parallel.split import Layout, Split
from training.perf import timing
from training.perf.devices import known_gpu
from training.perf.memory import Worker
from training.tasks.base import Inputs
from training.tasks.chat import REPEATS
from training.tasks.for_job import at_length, task_of
from training.trackers.base import Record
from training.trackers.loads import load_metrics

_OPEN_PHASES = 4
"""Prefetching may reach so many phases at once."""


class Trainer:
    def __init__(self, job: TrainJob, context: WorkerContext, device: torch.device) -> None:
        self.job, self.context, self.device = job, context, device
        train = job.train
        if train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if train.deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(train.deterministic)  # which loads the compiler
        torch.backends.cuda.matmul.allow_tf32 = train.tf32
        manifest = Manifest.load(job.shards)
        self.precision = choose_precision(train.precision, device)
        node_size = common_node_size(context.local_world_size, device)
        layout = Layout(context.world_size, job.parallel, node_size)
        self.mesh = Mesh(layout, train.gather_within_node, timeout_after(job.hang_timeout))
        row_tokens = manifest.seq_len  # a row may hold several options
        kind = machine.kind(device)
        worker = Worker(
            job.arch, train, layout, kind, self.precision, row_tokens, job.objective, job.teacher
        )
        self.compiled = choose_compile(job, self.precision, device, self.note)
        dtype = DTYPES[worker.dtype]
        self.task = task_of(job, manifest.vocabulary, device, dtype, self.compiled, self.mesh)
        self.weights = self.to_device(torch.tensor(list(self.task.terms.values())).float())
        """The weight of each term of the loss."""
        self._aside = {REPEATS, *(job.arch.further_losses if job.arch.has_penalties else ())}
        """The terms that the reported loss leaves out, so that it compares with any model's."""
        self._worker, self._memory = worker, self._least_memory(kind)
        stored = job.teacher and job.teacher.logits
        self._logits = StoredLogits(stored) if stored else None
        self._loader_of = lru_cache(_OPEN_PHASES)(self._open)
        speed = torch.tensor(_peak(device, self.precision))
        self._peak_flops = float(self.all_reduce(speed))
        held = dtype if worker.stage else torch.float32
        recomputed, fp8 = worker.recomputed_layers, self.precision == "fp8"
        build = builder(
            job.arch, held, self.compiled, recomputed, self.mesh.tensor, fp8, self.mesh.experts
        )
        self.engine = Engine(build, worker, self.mesh, device, _frozen_at_first(job))
        if job.first_new_piece:
            self.engine.speed_up_rows(job.first_new_piece, train.lr)
        self._aids = Aids(job.arch.dropout, job.arch.rope_base)
        self._span = 0.0
        """The length of the mean token's document in the last batch, if it had documents."""

    def utilisation(self, step: int, tokens_per_s: float) -> float:
        """The MFU of the step just taken: the model's arithmetic over the workers' peak."""
        seq_len = self.job.phase(step).seq_len
        flops = timing.model_flops(replace(self._worker, seq_len=seq_len), self._span or seq_len)
        return tokens_per_s * flops / self._peak_flops

    def note(self, text: str) -> None:
        if not self.context.rank:
            self.context.emit(Note(text))

    def _least_memory(self, kind: str) -> int:
        """That of the worker which has the least."""
        if kind == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
        else:
            total = host.memory() // self.context.local_world_size
        return int(self.all_reduce(torch.tensor(total), op=dist.ReduceOp.MIN))

    def loader(self, step: int) -> Loader:
        return self._loader_of(self.job.phase(step))

    def _open(self, phase: Phase) -> Loader:
        job, manifest = self.job, Manifest.load(phase.shards)
        worker = replace(
            self._worker,
            arch=replace(job.arch, dropout=phase.dropout),
            train=job.train.model_copy(update={"batch_size": phase.batch_size}),
            seq_len=manifest.seq_len,
        )
        split = Split.of(phase.batch_size, worker.layout.replicas, worker.most_rows(self._memory))
        task = self.task if phase.seq_len == job.seq_len else at_length(self.task, phase.seq_len)
        return Loader(job, phase, manifest, task, split, self._logits)

    def local_batch(self, step: int) -> LocalBatch:
        """This worker's rows of a step's global batch."""
        return self.loader(step).batch(step, self.mesh.replica, self.device.type == "cuda")

    def model_at(self, step: int, sample: Sample | None = None) -> Any:
        """The model, which `forward` from now on gives the settings that hold at this step."""
        job, phase = self.job, self.job.phase(step)
        rope_base = phase.rope_base or job.arch.rope_base
        self._aids = Aids(
            phase.dropout, rope_base, job.locality(step), job.has_matching_head, sample
        )
        return self.engine.model

    def step(
        self, step: int, batch: LocalBatch, signals: Callable[[], Sequence[bool]] = tuple
    ) -> Record:
        """Take one optimizer step, and return its metrics.

        `signals` is asked near the end of the step. Under that name, the result says for each one
        whether any worker has set it.
        """
        seed = seeds.derive(self.job.seed, "dropout", step, self.mesh.data.rank)
        seed_dropout(seed, self.mesh.tensor)
        model, arch = self.model_at(step, self._sample(step, batch)), self.job.arch
        own_totals = self.to_device(batch.totals)
        totals = self.all_reduce(own_totals, self.mesh.data.group)
        scales = self.weights / totals[:-3].clamp(min=1)  # [terms]
        sums = torch.zeros_like(scales)
        loads = model.loads = sums.new_zeros(arch.decoder_layers, arch.experts, dtype=torch.float64)

        def loss(inputs: Inputs) -> Tensor:
            part = self.forward(self.task.losses, inputs | {"scales": scales})
            sums.add_(part.detach())
            return part.mul(scales).sum()

        def tally() -> Tensor:
            counted = torch.cat([loads.flatten(), sums.double(), own_totals.double()])
            if self.mesh.tensor.rank:  # the first worker of its group has the same
                counted.zero_()
            if self.mesh.context.rank:  # it has other targets, but has read the same rows
                counted[-3:].zero_()
            more = torch.tensor([*_document_sizes(batch), *signals()], dtype=torch.float64)
            return torch.cat([counted, self.to_device(more)])

        lr = self.job.schedule.learning_rate(step, self.job.train)
        losses = [partial(loss, inputs) for inputs in batch.micro_batches]
        norm, tallied = self.engine.update(losses, tally, *self.job.rates(step, lr))
        terms = len(sums)
        by_expert, tallied = tallied.tensor_split([loads.numel()])
        sums, counts, rest = tallied.tensor_split([terms, 2 * terms])
        tokens, high, low, squares, lengths, *raised = map(int, rest.tolist())
        self._span = squares / max(lengths, 1)
        return {
            "step": step,
            **self.means(sums, counts),
            **load_metrics(by_expert.view(loads.shape).numpy(), self.job.train.evaluates_at(step)),
            "lr": lr,
            "grad_norm": norm if math.isfinite(norm) else math.nan,
            "tokens": tokens,
            "batch": batch_hash([high, low]),
            "signals": list(map(bool, raised)),
        }

    def _sample(self, step: int, batch: LocalBatch) -> Sample | None:
        stride = self.job.softmax_stride
        if stride == 1:
            return None
        targets = torch.cat([inputs["targets"] for inputs in batch.micro_batches])
        own = torch.bincount(targets, minlength=self.job.arch.vocab_size)
        counts = self.all_reduce(own, self.mesh.data.group)
        return sample_at(step, stride, counts > 0, self.mesh.tensor)

    def means(self, sums: Tensor, counts: Tensor) -> Record:
        """The loss, and each of its terms unless it is the only one."""
        means = (sums.float() / counts.float().clamp(min=1)).tolist()
        terms = dict(zip(self.task.terms, means, strict=True))
        loss = sum(
            w * terms[name] for name, w in self.task.terms.items() if name not in self._aside
        )
        named = terms.items() if list(self.task.terms.values()) != [1] else ()
        return {"loss": loss} | {f"{name}_loss": mean for name, mean in named}

    def forward(self, function: Callable[[Any, Inputs], Tensor], inputs: Inputs) -> Tensor:
        """Call a function of the model and one micro-batch, while the weights are at hand."""
        self.context.report_progress()
        inputs = {name: self.to_device(tensor) for name, tensor in inputs.items()}
        return self.engine(function, inputs, self._aids)

    def to_device(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)  # else the host would wait

    def all_reduce(self, tensor: Tensor, group: Any = None, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """A new tensor on the device, reduced over a group or else over all workers."""
        total = self.to_device(tensor).clone()
        dist.all_reduce(total, op, group)
        return total


def _peak(device: torch.device, precision: str) -> float:
    """The maker's dense peak in 16 bits. Where that is not known, the speed of a bare product."""
    known = known_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return known.flops if known else peak_flops(device, precision)


def _document_sizes(batch: LocalBatch) -> tuple[int, int]:
    """The sums of its documents' squared lengths and of their lengths, if they are kept apart."""
    starts = [each["document_starts"] for each in batch.micro_batches if "document_starts" in each]
    lengths = [each.diff().long() for each in starts]
    return sum(int(each.dot(each)) for each in lengths), sum(int(each.sum()) for each in lengths)


def _frozen_at_first(job: TrainJob) -> set[str]:
    """The trained weights that stay as they are while new ones learn."""
    if job.frozen_steps:
        weights = job.arch.weights.items()
        return {name for name, w in weights if not (w.part == "source" or w.adapts_to_source)}
    return set(imported.names(job.init)) if job.init and job.train.head_steps else set()
