"""The vocabulary projection and its loss in one pass, a chunk of rows at a time.

A chunk's logits become their own gradient and are multiplied back at once, so that no more than
one chunk's are ever held and none is computed twice.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from training.kernels import machine
from training.kernels.limits import CHUNK_LOGITS
from training.kernels.linear import autocast, product, uses_onednn
from training.kernels.top_logits import TopLogits
from training.parallel.tensor import ALONE, TensorGroup

VOCABULARY_GRAIN = {"cpu": 1, "cuda": 128}
"""Tensor cores are several times slower on a size that is not a multiple of this."""
_PADDING_LOGIT = -1e4
"""The logit of a piece that only fills the vocabulary up. fp16 holds it."""
_CACHED_LOGITS = 1 << 18
"""So many stay in a processor's cache over the several passes that soft targets take."""

_Chunk = Callable[[slice], tuple[Tensor, Tensor]]
"""Some rows' summed losses, and the [rows, vocabulary] gradient of their logits."""


class Logits(NamedTuple):
    """[rows, vocabulary] logits that are yet to be computed."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    group: TensorGroup = ALONE
    """The workers among which the vocabulary is split, in equal parts."""

    @classmethod
    def computed(cls, logits: Tensor) -> "Logits":
        """Those that a model has computed itself. They stand as `hidden`, with an empty weight."""
        return cls(logits, logits.new_empty(logits.shape[-1], 0), None)

    @property
    def is_computed(self) -> bool:
        return not self.weight.shape[1]

    def part_for(self, group: TensorGroup) -> "Logits":
        """One worker's part of logits that are whole."""
        if group.size == 1:
            return self
        size = -(-len(self.weight) // group.size)
        own = slice(group.rank * size, (group.rank + 1) * size)
        if self.is_computed:
            return Logits.computed(self.hidden[:, own]).padded_to(size)._replace(group=group)
        bias = None if self.bias is None else self.bias[own]
        return Logits(self.hidden, self.weight[own], bias, group).padded_to(size)

    def padded_to(self, size: int) -> "Logits":
        """With a vocabulary of this size: cut, or with more pieces that have no probability."""
        more = size - len(self.weight)
        if not more:
            return self
        if self.is_computed:
            padded = Logits.computed(F.pad(self.hidden, (0, more), value=_PADDING_LOGIT))
            return padded._replace(group=self.group)
        if more < 0:
            bias = None if self.bias is None else self.bias[:size]
            return self._replace(weight=self.weight[:size], bias=bias)
        bias = self.weight.new_zeros(len(self.weight)) if self.bias is None else self.bias
        bias = F.pad(bias, (0, more), value=_PADDING_LOGIT)
        return self._replace(weight=F.pad(self.weight, (0, 0, 0, more)), bias=bias)

    def cut_at(self, vocab_size: int) -> "Logits":
        """Without probability for the rows of the last worker's table that lie past the end."""
        size = len(self.weight)
        real = vocab_size - self.group.rank * size
        if real >= size:
            return self
        bias = self.weight.new_zeros(real) if self.bias is None else self.bias[:real]
        return self._replace(bias=F.pad(bias, (0, size - real), value=_PADDING_LOGIT))

    def own(self, targets: Tensor) -> Tensor:
        """Each target's column in this worker's part, or -1 if another worker has it."""
        if self.group.size == 1:
            return targets
        columns = targets - self.group.rank * len(self.weight)
        return columns.where((columns >= 0) & (columns < len(self.weight)), -1)

    def ready(self) -> "Logits":
        """The same in autocast's type, with the vocabulary padded to a multiple of its grain."""
        hidden = self.group.fan_out(autocast(self.hidden))
        bias = None if self.bias is None else autocast(self.bias)
        size = len(self.weight)
        size += -size % VOCABULARY_GRAIN[machine.kind(hidden.device)]
        return Logits(hidden, autocast(self.weight), bias, self.group).padded_to(size)

    def of(self, rows: slice) -> Tensor:
        if self.is_computed:
            return self.hidden[rows].clone()  # the losses work in place
        return product(self.hidden[rows], self.weight, self.bias)

    def whole(self) -> Tensor:
        """All workers' logits side by side, with a gradient."""
        if self.is_computed:
            return self.hidden
        hidden = self.group.fan_out(self.hidden)
        return self.group.concatenate(F.linear(hidden, self.weight, self.bias))

    def chunks(self, models: int = 1) -> list[slice]:
        rows, most = len(self.hidden), CHUNK_LOGITS[machine.kind(self.hidden.device)]
        return _slices(rows, -(-models * rows * len(self.weight) // most))


def _slices(rows: int, count: int) -> list[slice]:
    count = min(rows, count)
    return [slice(i * rows // count, (i + 1) * rows // count) for i in range(count)]


def cross_entropy(
    logits: Logits, targets: Tensor, compiled: bool = False, is_sampled: bool = False
) -> Tensor:
    """The sum, in fp32, over the logits' rows and their [rows] targets.

    If the vocabulary `is_sampled`, its size changes from step to step.
    """
    targets = logits.own(targets)
    logits = logits.ready()
    group = logits.group
    in_place = logits.hidden.is_cpu and logits.hidden.dtype != torch.float16 and group.size == 1
    softmax = _fused(_softmax if torch.is_grad_enabled() else _loss_alone, compiled, is_sampled)

    def chunk(rows: slice) -> tuple[Tensor, Tensor]:
        result = _softmax_in_place(logits.of(rows), targets[rows]) if in_place else None
        return result or softmax(logits.of(rows), targets[rows], group)

    return _summed(logits, chunk, logits.chunks(), ())


def distillation(
    student: Logits,
    teacher: Logits | TopLogits,
    targets: Tensor,
    temperature: float,
    scales: Tensor,
    compiled: bool = False,
) -> Tensor:
    """The sums of T²·KL(teacher ‖ student), and of the first rows' cross-entropy at `targets`.

    There is one gradient for both, so the caller must weigh the two in proportion to `scales`.
    """
    group = student.group
    targets = student.own(targets)
    if isinstance(teacher, TopLogits):
        columns = student.own(teacher.ids)
        teacher = TopLogits(columns.clamp(min=0), teacher.log_q, teacher.weights * (columns >= 0))
        soft_loss = _fused(_top_soft, compiled)
    else:
        teacher = teacher.part_for(group).ready()
        soft_loss = _fused(_soft if group.size == 1 else _split_soft, compiled)
    student = student.ready()
    shares = scales / scales.sum().clamp(min=1e-30)

    def chunk(rows: slice) -> tuple[Tensor, Tensor]:
        ours, theirs, known = student.of(rows), teacher.of(rows), targets[rows]
        losses = ours.new_zeros(2, dtype=torch.float32)
        parts = 1 + ours.numel() // _CACHED_LOGITS if ours.is_cpu else 1
        for part in _slices(len(ours), parts):
            taught = theirs.of(part) if isinstance(theirs, TopLogits) else [theirs[part]]
            soft, grad = soft_loss(ours[part], *taught, temperature, shares[0], group)
            losses[0] += soft
            count = len(known[part])
            if count:
                hard, more = _fused(_softmax, compiled)(ours[part][:count], known[part], group)
                losses[1] += hard
                grad[:count].addcmul_(more, shares[1])
            ours[part] = grad
        return losses, ours

    return _summed(student, chunk, student.chunks(models=2), (2,))


def _summed(logits: Logits, chunk: _Chunk, chunks: list[slice], shape: tuple[int, ...]) -> Tensor:
    total = logits.hidden.new_zeros(shape, dtype=torch.float32)
    with torch.autocast(logits.hidden.device.type, enabled=False):
        if torch.is_grad_enabled():
            total = _Summed.apply(logits.hidden, logits.weight, logits.bias, chunk, chunks, shape)
        else:
            total = sum((chunk(rows)[0] for rows in chunks), total)
        return logits.group.sum(total)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        chunk: _Chunk,
        chunks: list[slice],
        shape: tuple[int, ...],
    ) -> Tensor:
        loss = hidden.new_zeros(shape, dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden, dtype=torch.float32 if hidden.is_cpu else None)
        grad_weight = grad_bias = None
        if bias is not None and bias.requires_grad:
            grad_bias = torch.zeros_like(bias, dtype=torch.float32)
        for rows in chunks:
            part, grad = chunk(rows)
            loss += part
            if not weight.shape[1]:  # the logits were computed
                grad_hidden[rows] = grad
                continue
            if hidden.is_cpu:
                grad_hidden[rows] = product(grad, weight.T)
            else:
                torch.mm(grad, weight, out=grad_hidden[rows])
            grad_weight = _add_product(grad_weight, grad, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
            del grad
        if grad_weight is None:
            grad_weight = torch.zeros_like(weight)
        ctx.grads = grad_hidden, grad_weight, grad_bias
        ctx.dtype = hidden.dtype
        return loss

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        ctx.grads = None  # so that they are freed
        scale = scales.sum()
        return *(g if g is None else _scaled(g, scale, ctx.dtype) for g in grads), None, None, None


def _scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if grad.is_cpu:
        return grad.mul_(scale).to(dtype)
    # One pass. As a vector, the scale keeps the arithmetic in fp32.
    out = grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype)
    return torch.mul(grad, scale.view(1), out=out)


def _add_product(total: Tensor | None, grad: Tensor, hidden: Tensor) -> Tensor:
    """Add gradᵀ · hidden to a [vocabulary, hidden] sum in fp32."""
    if uses_onednn(grad):
        part = product(hidden.T, grad.T).T  # this way round, the small operand is the one copied
    elif total is not None and grad.dtype == torch.float32:
        return total.addmm_(grad.T, hidden)
    elif not grad.is_cpu and grad.dtype != torch.float32:  # the product itself adds in fp32
        if total is None:
            return torch.mm(grad.T, hidden, out_dtype=torch.float32)
        return torch.addmm(total, grad.T, hidden, out_dtype=torch.float32, out=total)
    else:
        part = grad.T @ hidden
    return part.float().contiguous() if total is None else total.add_(part)


def _log_softmax(logits: Tensor, group: TensorGroup) -> Tensor:
    if group.size == 1:
        return logits.log_softmax(-1, dtype=torch.float32)
    logits = logits.float()
    return logits - group.stack(logits.logsumexp(-1, keepdim=True)).logsumexp(0)


def _loss(log_p: Tensor, targets: Tensor) -> Tensor:
    return -log_p.gather(1, targets[:, None].clamp(min=0)).where(targets[:, None] >= 0, 0).sum()


def _loss_alone(logits: Tensor, targets: Tensor, group: TensorGroup) -> tuple[Tensor, None]:
    return _loss(_log_softmax(logits, group), targets), None


def _softmax(logits: Tensor, targets: Tensor, group: TensorGroup) -> tuple[Tensor, Tensor]:
    log_p = _log_softmax(logits, group)
    loss = _loss(log_p, targets)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return loss, log_p.exp_().sub_(is_target.to(torch.uint8)).to(logits.dtype)


def _split_soft(
    ours: Tensor, theirs: Tensor, temperature: float, share: Tensor, group: TensorGroup
) -> tuple[Tensor, Tensor]:
    log_p, log_q = (_log_softmax(logits.float() / temperature, group) for logits in (ours, theirs))
    q = log_q.exp()
    loss = (log_q - log_p).mul_(q).sum() * temperature**2
    return loss, log_p.exp_().sub_(q).mul_(share * temperature).to(ours.dtype)


def _soft(
    ours: Tensor, theirs: Tensor, temperature: float, share: Tensor, group: TensorGroup
) -> tuple[Tensor, Tensor]:
    """`_split_soft` for a whole vocabulary."""
    # log p is its logit plus one shift for the row. Two softmaxes cost far less than logs and exps.
    a, b = (logits.to(torch.float32, copy=True).div_(temperature) for logits in (ours, theirs))
    p, q = a.softmax(-1), b.softmax(-1)
    shifts = (q.amax(-1) / p.amax(-1)).log() - b.amax(-1) + a.amax(-1)
    loss = (b.sub_(a).mul_(q).sum(-1) + shifts).sum() * temperature**2
    return loss, p.sub_(q).mul_(share * temperature).to(ours.dtype)


def _top_soft(
    ours: Tensor,
    columns: Tensor,
    log_q: Tensor,
    weights: Tensor,
    temperature: float,
    share: Tensor,
    group: TensorGroup,
) -> tuple[Tensor, Tensor]:
    """`_split_soft` for `TopLogits`, whose `weights` are 0 where another worker has the piece."""
    log_p = _log_softmax(ours.float() / temperature, group)
    loss = (log_q - log_p.gather(1, columns)).mul_(weights).sum() * temperature**2
    grad = log_p.exp_().scatter_add_(1, columns, -weights)
    return loss, grad.mul_(share * temperature).to(ours.dtype)


@cache
def _fused(
    function: Callable[..., Any], compiled: bool, any_width: bool = False
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Compiled for any number of rows. Only at a known width does a softmax take one pass."""
    if not compiled:
        return function
    kernel = torch.compile(function, dynamic=False)

    def run(*arguments: Any) -> tuple[Tensor, Tensor]:
        # Detached, a slice is no view, and the compiler does not look at the whole tensor's size.
        given = [each.detach() if torch.is_tensor(each) else each for each in arguments]
        for tensor in filter(torch.is_tensor, given):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())[: 1 + any_width]))
        return kernel(*given)

    return run


def _softmax_in_place(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """`_softmax` in one pass, in fp32 or bf16; None if a target's probability underflows."""
    grad = torch.softmax(logits, -1, out=logits)
    rows = torch.arange(len(grad))
    chosen = grad[rows, targets].float()
    if chosen.min() < 1e-30:
        return None
    if grad.dtype == torch.bfloat16:  # near 1 it has no digits left, but the other pieces have
        grad[rows, targets] = 0
        sure = (chosen > 0.5).nonzero()[:, 0]
        chosen[sure] = 1 - grad[sure].sum(1, dtype=torch.float32)
    grad[rows, targets] = (chosen - 1).to(grad.dtype)
    return -chosen.log().sum(), grad
