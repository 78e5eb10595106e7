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
from training.tasks.base import Inputs, MicroBatch, Task, picked
from training.tasks.finetune import Labelling


@dataclass(frozen=True)
class Distilling:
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
            arrays["places"] = np.append(arrays["places"], arrays.pop("others"))
        places = len(arrays["places"])
        soft = targets if isinstance(self.task, Labelling) else places
        return MicroBatch(arrays, [soft, targets, places], tokens)

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        return self.task.states(model, inputs)

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        if not self.teacher:
            return self.task.losses(model, inputs)
        task, teacher, temperature = self.task, self.teacher, self.settings.temperature
        with torch.no_grad():
            theirs = picked(task.states(teacher, inputs), inputs["places"])  # [places, hidden]
        ours = picked(task.states(model, inputs), inputs["places"])
        if isinstance(task, Labelling):
            assert model.arch.head
            logits, taught = task.logits(model, ours, inputs), task.logits(teacher, theirs, inputs)
            soft = soft_loss(logits, taught, temperature, model.arch.head.kind)
            hard = task.hard(logits, inputs["labels"])
        else:
            outputs = model.output(ours), teacher.output(theirs)
            soft, hard = vocabulary.distillation(
                *outputs, inputs["targets"], temperature, inputs["scales"][:2], model.compiles
            )
        cosine = 1 - F.cosine_similarity(model.projected(ours).float(), theirs.float())
        return torch.stack([soft, hard, cosine.sum()])


def soft_loss(ours: Tensor, theirs: Tensor, temperature: float, kind: str) -> Tensor:
    """The sum over [labels, classes] logits of T²·KL(teacher ‖ student), or the squared error."""
    if kind == "regression":
        return (ours - theirs).square().mean(1).sum()
    classes = 1
    if kind == "multi":  # each label is a choice between itself and nothing
        classes = ours.shape[1]
        ours, theirs = (F.pad(logits.reshape(-1, 1), (0, 1)) for logits in (ours, theirs))
    log_p, log_q = ((logits / temperature).log_softmax(1) for logits in (ours, theirs))
    return F.kl_div(log_p, log_q, reduction="sum", log_target=True) * temperature**2 / classes
