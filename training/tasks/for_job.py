"""Finds the task that a training job asks for."""

from dataclasses import replace
from typing import Any

import torch

from data_prep.objectives.base import Vocabulary
from training.checkpoint import imported
from training.job.train_job import TrainJob
from training.model.making import with_weights
from training.model.mixture import BALANCE
from training.parallel.mesh import Mesh
from training.tasks.base import COMPILED_WIDTHS, Task, WithFurtherLosses
from training.tasks.chat import Conversations
from training.tasks.distill import Distillation
from training.tasks.finetune import loss_of
from training.tasks.labelling import Labelling
from training.tasks.pretrain import LOSSES, MaskedLM, MaskedLMAtAllPositions, TokenLoss


def task_without_teacher(
    job: TrainJob, vocabulary: Vocabulary, all_positions: bool
) -> Labelling | TokenLoss:
    arch = job.arch
    if job.is_chat:
        weight = 0 if job.teacher else job.unlikelihood
        return Conversations(job.objective, vocabulary, job.seq_len, unlikelihood=weight)
    if not arch.head:
        loss = LOSSES[job.objective.loss]
        loss = MaskedLMAtAllPositions if all_positions and loss is MaskedLM else loss
        return loss(job.objective, vocabulary, job.seq_len, mask_documents=job.mask_documents)
    if job.teacher:  # a BERT needs the segments that its student does without
        arch = replace(arch, segment_types=max(arch.segment_types, job.teacher.arch.segment_types))
    return loss_of(arch, vocabulary, job.seq_len)


def task_of(
    job: TrainJob,
    vocabulary: Vocabulary,
    device: torch.device,
    dtype: torch.dtype,
    compiled: bool = False,
    mesh: Mesh | None = None,
) -> Task:
    teacher, model = job.teacher, None
    at_all = bool(teacher and teacher.settings.taught and teacher.settings.positions == "all")
    own = task_without_teacher(job, vocabulary, at_all)
    if compiled:
        own = replace(own, widths=COMPILED_WIDTHS)
    if mesh and isinstance(own, TokenLoss):
        # Workers that share experts must have equally many tokens, whatever their rows hold.
        own = replace(own, row=mesh.context, widths=1 if mesh.experts.size > 1 else own.widths)
    if teacher and teacher.runs:
        model = with_weights(teacher.arch, imported.weights(teacher.folder), dtype).place(device)
    task: Task = Distillation(own, model, teacher.settings) if teacher else own
    further = job.arch.further_losses | ({BALANCE: job.train.balancing} if job.arch.experts else {})
    return WithFurtherLosses(task, further, job.arch.has_penalties) if further else task


def at_length(task: Any, seq_len: int) -> Any:
    """A pretraining task for rows of another length, with the same teacher if it has one."""
    if isinstance(task, Distillation | WithFurtherLosses):
        return replace(task, task=at_length(task.task, seq_len))
    return replace(task, seq_len=seq_len)
