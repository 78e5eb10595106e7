"""Distillation: any task, with a teacher's logits and last states as further targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.objectives.base import Row
from training.kernels import vocabulary
from training.models.transformer import Transformer
from training.settings import DistillSettings
from training.tasks.base import Inputs, MicroBatch, Task, at_positions
from training.tasks.labelling import Labelling


@dataclass(frozen=True)
class Distillation:
    task: Task
    teacher: Transformer | None
    """Not needed where only the hard loss has a weight."""
    settings: DistillSettings

    @property
    def terms(self) -> dict[str, float]:
        names = ("soft", "hard", "cosine") if self.teacher else ("hard",)
        return {name: getattr(self.settings, name) for name in names}

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        arrays, (targets,), tokens = self.task.collate(rows, size)
        if not self.teacher:
            return MicroBatch(arrays, [targets], tokens)
        if "others" in arrays:
            arrays["positions"] = np.append(arrays["positions"], arrays.pop("others"))
        positions = len(arrays["positions"])
        soft = targets if isinstance(self.task, Labelling) else positions
        return MicroBatch(arrays, [soft, targets, positions], tokens)

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        return self.task.states(model, inputs)

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        if not self.teacher:
            return self.task.losses(model, inputs)
        task = self.task
        temperature = self.settings.temperature
        with torch.no_grad():
            theirs = at_positions(task.states(self.teacher, inputs), inputs)
        ours = at_positions(task.states(model, inputs), inputs)
        if isinstance(task, Labelling):
            logits = task.logits(model, ours, inputs)
            soft = task.soft_loss(logits, task.logits(self.teacher, theirs, inputs), temperature)
            hard = task.hard_loss(logits, inputs["labels"])
        else:
            outputs = model.output(ours), self.teacher.output(theirs)
            soft, hard = vocabulary.distillation(
                *outputs, inputs["targets"], temperature, inputs["scales"][:2], model.compiles
            )
        cosine = 1 - F.cosine_similarity(model.projected(ours).float(), theirs.float())
        return torch.stack([soft, hard, cosine.sum()])
