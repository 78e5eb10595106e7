"""Which task a job has."""

import torch

from data_prep.objectives.base import Vocabulary
from training.checkpoint import imported
from training.job import TrainJob
from training.models.transformer import with_weights
from training.tasks.base import Task
from training.tasks.distill import Distilling
from training.tasks.finetune import finetuning_task
from training.tasks.pretrain import pretraining_task


def own_task(job: TrainJob, vocabulary: Vocabulary, everywhere: bool = False) -> Task:
    """The one that it would have without a teacher."""
    if job.arch.head:
        return finetuning_task(job.arch, vocabulary, job.seq_len)
    return pretraining_task(job.arch, job.objective, vocabulary, job.seq_len, everywhere)


def task_of(
    job: TrainJob, vocabulary: Vocabulary, device: torch.device, dtype: torch.dtype
) -> Task:
    if not job.teacher:
        return own_task(job, vocabulary)
    folder, arch, settings = job.teacher
    if not settings.taught:
        return Distilling(own_task(job, vocabulary), None, settings)
    teacher = with_weights(arch, imported.weights(folder)).to(device, dtype)
    return Distilling(own_task(job, vocabulary, settings.positions == "all"), teacher, settings)
