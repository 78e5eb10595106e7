"""Finds the task that a training job asks for."""

import torch

from data_prep.objectives.base import Vocabulary
from training.checkpoint import imported
from training.job import TrainJob
from training.models.transformer import with_weights
from training.tasks.base import Task
from training.tasks.distill import Distillation
from training.tasks.pretrain import pretraining_task
from training.tasks.registry import TASKS


def task_without_teacher(job: TrainJob, vocabulary: Vocabulary, all_positions: bool) -> Task:
    if job.arch.head:
        return TASKS[job.arch.head.task].loss(job.arch, vocabulary, job.seq_len)
    return pretraining_task(job.objective, vocabulary, job.seq_len, all_positions)


def task_of(
    job: TrainJob, vocabulary: Vocabulary, device: torch.device, dtype: torch.dtype
) -> Task:
    if not job.teacher:
        return task_without_teacher(job, vocabulary, all_positions=False)
    folder, arch, settings = job.teacher
    teacher = None
    if settings.taught:
        teacher = with_weights(arch, imported.weights(folder)).to(device, dtype)
    all_positions = settings.taught and settings.positions == "all"
    return Distillation(task_without_teacher(job, vocabulary, all_positions), teacher, settings)
