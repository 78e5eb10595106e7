"""Distillation: any task, with a teacher's logits and states as further targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.objectives.base import Row
from data_prep.tasks.storing import TEACHER
from training.kernels import top_logits, vocabulary
from training.model.base import Trace
from training.model.stack import Transformer
from training.parallel.tokens import UNSHARED
from training.settings import DistillSettings
from training.tasks.base import LOGITS, Arrays, Inputs, MicroBatch, at_positions, real_tokens
from training.tasks.labelling import Labelling, as_floats, joined
from training.tasks.pretrain import TokenLoss

_LEAST_RELATION_WIDTH = 4


@dataclass(frozen=True)
class Distillation:
    task: Labelling | TokenLoss
    teacher: Transformer | None
    """Not needed where only the hard loss has a weight, or where the rows hold its outputs."""
    settings: DistillSettings

    @property
    def terms(self) -> dict[str, float]:
        names = ["soft", "hard"] if self.settings.taught else ["hard"]
        names += ["cosine", *self._inner_terms] if self.teacher else []
        return {name: getattr(self.settings, name) for name in names}

    @property
    def _inner_terms(self) -> list[str]:
        return [name for name in ("hidden", "relations") if getattr(self.settings, name)]

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        arrays, (targets,), tokens = self.task.collate(rows, size)
        if not self.teacher:
            if self.settings.taught and isinstance(self.task, TokenLoss):
                arrays[LOGITS] = _stored_logits(self.task, rows, arrays)
            elif self.settings.taught:
                arrays[TEACHER] = as_floats(joined([row[TEACHER] for row in rows]))
            return MicroBatch(arrays, [targets] * len(self.terms), tokens)
        if "others" in arrays:
            arrays["positions"] = np.append(arrays["positions"], arrays.pop("others"))
        positions = len(arrays["positions"])
        soft = targets if isinstance(self.task, Labelling) else positions
        counts = [soft, targets, positions]
        if self._inner_terms:
            arrays["compared"] = real_tokens(arrays, rows)
            counts += [int(arrays["compared"].sum())] * len(self._inner_terms)
        return MicroBatch(arrays, counts, tokens)

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        settings = self.settings
        if not settings.taught:
            return self.task.losses(model, inputs)
        if not self.teacher:
            ours, _ = self._traced(model, inputs)
            if TEACHER in inputs:
                return self._of_labels(model, ours, inputs[TEACHER], inputs)
            top = top_logits.unpacked(inputs[LOGITS], model.arch.vocab_size)
            return self._of_tokens(model, ours, top, inputs)
        with torch.no_grad():
            theirs, their_trace = self._traced(self.teacher, inputs)
        ours, our_trace = self._traced(model, inputs)
        if isinstance(self.task, Labelling):
            outputs = self.task.outputs(self.teacher, theirs)
            soft, hard = self._of_labels(model, ours, outputs, inputs)
        else:
            # Tables may have spare rows beyond the tokenizer's pieces, and not the same number.
            taught = self.teacher.output(theirs).padded_to(model.arch.vocab_size)
            soft, hard = self._of_tokens(model, ours, taught, inputs)
        cosine = soft.new_zeros(())
        if not (model.arch.gives_logits or self.teacher.arch.gives_logits):
            cosine = 1 - F.cosine_similarity(model.projected(ours).float(), theirs.float())
        sums = [soft, hard, cosine.sum()]
        if settings.hidden:
            states = list(map(model.projected, our_trace.states))
            sums.append(hidden_loss(states, their_trace.states, inputs["compared"]))
        if settings.relations:
            both = our_trace.projections, their_trace.projections
            sums.append(relation_loss(*both, inputs["compared"], settings.relation_heads))
        return torch.stack(sums)

    def _of_tokens(
        self,
        model: Transformer,
        states: Tensor,
        taught: vocabulary.Logits | top_logits.TopLogits,
        inputs: Inputs,
    ) -> Tensor:
        """The soft and the hard loss over the vocabulary."""
        logits, targets, scales = model.output(states), inputs["targets"], inputs["scales"][:2]
        temperature = self.settings.temperature
        return vocabulary.distillation(logits, taught, targets, temperature, scales, model.compiles)

    def _of_labels(
        self, model: Transformer, states: Tensor, taught: Tensor, inputs: Inputs
    ) -> Tensor:
        """The soft and the hard loss of a task with a head, given the teacher's head's outputs."""
        task = self.task
        assert isinstance(task, Labelling)
        outputs = task.outputs(model, states)
        ours, theirs = (task.arranged(each, inputs) for each in (outputs, taught.view_as(outputs)))
        soft = task.soft_loss(ours, theirs, self.settings.temperature)
        return torch.stack([soft, task.hard_loss(ours, inputs["labels"])])

    def _traced(self, model: Transformer, inputs: Inputs) -> tuple[Tensor, Trace]:
        """The states that predict; and those of the last stack's layers, if a term needs them."""
        trace = Trace(list(model.arch.stacks)[-1], bool(self.settings.relations))
        model.trace = trace if self._inner_terms else None
        try:
            return at_positions(self.task.states(model, inputs), inputs), trace
        finally:
            model.trace = None


def _stored_logits(task: TokenLoss, rows: Sequence[Row], arrays: Arrays) -> np.ndarray:
    """The words of this worker's targets, out of those of the whole rows."""
    words = np.concatenate([np.zeros(0, np.int32), *(row[LOGITS] for row in rows)], axis=None)
    words = words.reshape(-1, top_logits.WORDS)
    if "stretch" not in arrays or not rows:
        return words
    whole = replace(task, row=UNSHARED).collate(rows, len(rows)).arrays
    return words[np.isin(whole["positions"] % whole["ids"].shape[1], arrays["stretch"])]


def hidden_loss(ours: list[Tensor], theirs: list[Tensor], tokens: Tensor) -> Tensor:
    """TinyBERT's mean squared error between the states at the same relative depth.

    Each state is normalised first, since those of a pre-norm model grow from layer to layer. The
    sum is over the [batch, length] `tokens`, which are false at padding.
    """
    stride = (len(theirs) - 1) / (len(ours) - 1)
    errors = []
    for depth, state in enumerate(ours):
        target = theirs[int(depth * stride + 0.5)]
        errors.append((_normalised(state) - _normalised(target)).square().mean(-1))
    return (torch.stack(errors).mean(0) * tokens).sum()


def _normalised(states: Tensor) -> Tensor:
    return F.layer_norm(states.float(), states.shape[-1:])


def relation_loss(
    ours: list[Tensor], theirs: list[Tensor], tokens: Tensor, most_heads: int
) -> Tensor:
    """MiniLMv2's KL divergences of how queries relate to queries, and keys and values likewise."""
    widths = [each.shape[-1] for each in (*ours, *theirs)]
    most = min(most_heads, max(1, min(widths) // _LEAST_RELATION_WIDTH))
    heads = max(n for n in range(1, most + 1) if math.gcd(*widths) % n == 0)  # of equal widths
    total = tokens.new_zeros((), dtype=torch.float32)
    for student, teacher in zip(ours, theirs, strict=True):
        log_p = _relations(student, heads, tokens)
        log_q = _relations(teacher, heads, tokens)
        divergence = F.kl_div(log_p, log_q, reduction="none", log_target=True).sum(-1).mean(1)
        total = total + (divergence * tokens).sum()
    return total


def _relations(vectors: Tensor, heads: int, tokens: Tensor) -> Tensor:
    """[batch, length, width] to [batch, heads, length, length] log-probabilities."""
    parts = vectors.float().unflatten(-1, (heads, -1)).transpose(1, 2)
    scores = parts @ parts.mT / math.sqrt(parts.shape[-1])
    return scores.masked_fill(~tokens[:, None, None], -1e4).log_softmax(-1)
