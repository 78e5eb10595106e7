"""One transformer layer, as a pure function of its weights, so that it compiles under ZeRO."""

from collections.abc import Callable
from itertools import count
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from training.kernels.dropout import dropout_add
from training.kernels.linear import linear
from training.kernels.norms import saved_for_norm
from training.model.context import Context
from training.model.spec import Sublayer, Tensors, normalize


def block(x: Tensor, weights: Tensors, context: Context) -> tuple[Tensor, Tensors]:
    """[batch, length, hidden] to the same, and its sublayers' further losses."""
    return _through(context.layer.sublayers, x, weights, context)


def _through(
    sublayers: tuple[Sublayer, ...], x: Tensor, weights: Tensors, context: Context
) -> tuple[Tensor, Tensors]:
    arch = context.arch
    losses: Tensors = {}
    if arch.pre_norm and context.keys is not None:
        context = context._replace(keys=normalize(context.keys, weights, "self_norm", arch))
    for number, sublayer in enumerate(sublayers):
        norm = f"{sublayer.name}_norm"
        normal = normalize(x, weights, norm, arch) if arch.pre_norm else x
        if context.layer.normalizes_input and not number:
            x = normal
        output, more = sublayer(normal, weights, context)
        x, losses = saved_for_norm(dropout_add(output, x, context.dropout)), losses | more
        if not arch.pre_norm:
            x = normalize(x, weights, norm, arch)
    return x, losses


def until_last_projection(
    x: Tensor, weights: Tensors, context: Context
) -> tuple[Tensor, Tensor, Tensors]:
    """Most of a pre-norm block: its residual stream, that projection's input, and its losses."""
    *first, last = context.layer.sublayers
    x, losses = _through(tuple(first), x, weights, context)
    normal = normalize(x, weights, f"{last.name}_norm", context.arch)
    return x, last.inner(normal, weights, context), losses


def recomputed(
    prepared: Callable[[Any], Any], x: Tensor, weights: Tensors, context: Context
) -> tuple[Tensor, Tensors]:
    """A block that keeps only its input, and runs again in the backward pass.

    `prepared` gives a function as it is to run, such as compiled.
    """
    last = context.layer.sublayers[-1]
    # In FP8 the last projection must be compiled with the rest, which fuses its conversions.
    if context.fp8 or not context.arch.pre_norm or type(last).__call__ is not Sublayer.__call__:
        return checkpoint(prepared(block), x, weights, context, use_reentrant=False)
    passes = count()

    def projected(x: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        x, inner, losses = prepared(until_last_projection)(x, weights, context)
        # No gradient needs this product, so the second pass only saves its operands.
        output = linear(inner, weights[f"{last.name}_out_weight"], multiplies=not next(passes))
        return x, output, losses

    x, output, losses = checkpoint(projected, x, use_reentrant=False)
    output, bias = context.group.sum(output), weights.get(f"{last.name}_out_bias")
    return dropout_add(output if bias is None else output + bias, x, context.dropout), losses
