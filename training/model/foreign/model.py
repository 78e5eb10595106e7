"""Puts a `transformers` model behind the methods that the tasks call.

DeepSpeed never sees that model's modules, many of which read one another's weights. It sees this
one, which holds the same parameters as ours does: the outer ones itself, and the others by layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from data_prep.objectives.base import IGNORED
from training.kernels.vocabulary import Logits
from training.model.aids import Aids
from training.model.base import Model, compiled_anew, saved_by_reference, states_at
from training.model.foreign.architecture import ForeignArchitecture
from training.model.foreign.network import call, logits_of, tensors_of, wrap_forward
from training.model.foreign.probe import dropouts


class _Layer(nn.Module):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        for number, parameter in enumerate(parameters):
            self.register_parameter(str(number), parameter)

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class _Touch(torch.autograd.Function):
    """Gives each weight of a layer a gradient, at the layer's input and no sooner.

    ZeRO needs all workers to finish the same gradients in the same order, though a layer may use
    other weights for other tokens.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.zeros = [weight.new_zeros(()).expand_as(weight) for weight in weights]
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *ctx.zeros


class Foreign(Model):
    arch: ForeignArchitecture
    network: Any

    def __init__(
        self,
        arch: ForeignArchitecture,
        network: Any,
        compiled: bool = False,
        recomputed_layers: int = 0,
    ) -> None:
        super().__init__(arch, compiled)
        self.__dict__["network"] = network  # and so no submodule
        self._rate = arch.dropout
        if arch.projection:
            self.projection_weight = nn.Parameter(torch.zeros(arch.projection, arch.hidden))
        self._stored: dict[str, Any] = self.weights | tensors_of(network)
        owned: dict[str, list[nn.Parameter]] = {"": []}
        for name, parameter in self.stored_weights().items():
            owned.setdefault(arch.weights[name].layer, []).append(parameter)
        for number, parameter in enumerate(owned[""][: -1 if arch.projection else None]):
            self.register_parameter(str(number), parameter)
        [stack] = arch.stacks
        names = arch.layer_names(stack) if arch.layer_list else []
        self.layers = nn.ModuleList()
        for number, name in enumerate(names):
            layer, module = _Layer(owned.get(name, [])), network.get_submodule(name)
            self.layers.append(layer)
            may_skip = bool(arch.code) or any(
                isinstance(m, nn.ModuleList) for m in module.modules()
            )
            wrap_forward(module, partial(self._run, layer, number < recomputed_layers, may_skip))
        if arch.logit_scale:  # its logits are then the states, which the fused loss projects
            wrap_forward(network.get_output_embeddings(), lambda _, states: states)

    def stored_weights(self) -> dict[str, nn.Parameter]:
        declared = self.arch.weights.items()
        return {name: self._stored[name] for name, each in declared if each.optimizer != "constant"}

    def constants(self) -> dict[str, Tensor]:
        declared = self.arch.weights.items()
        return {name: self._stored[name] for name, each in declared if each.optimizer == "constant"}

    def place(self, device: torch.device) -> Self:
        self.network.to(device)
        return super().place(device)

    def train(self, mode: bool = True) -> Self:
        self.network.train(mode)
        return super().train(mode)

    def forward(self, task: Callable[[Any, Any], Tensor], batch: Any, aids: Aids) -> Tensor:
        if aids.dropout != self._rate:
            self._rate = aids.dropout
            _set_dropout(self.network, aids.dropout)
        return super().forward(task, batch, aids)

    def encode(
        self, ids: Tensor, mask: Tensor | None, segments: Any = None, wanted: Any = None, *_: Any
    ) -> Tensor:
        return states_at(self._states(ids, mask), wanted)

    def decode(self, ids: Tensor, *_: Any, **options: Any) -> Tensor:
        """No token sees the padding after it. `documents` need `probe.keeps_texts_apart`."""
        if options.get("documents"):
            return logits_of(call(self.network, ids, position_ids=options["positions"]))
        return self._states(ids)

    def _output(self, states: Tensor) -> Logits:
        if not self.arch.logit_scale:
            return Logits.computed(states)
        head = self.network.get_output_embeddings()
        return Logits(states, head.weight, head.bias)

    def _states(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """The input of its output projection, or its logits where the loss cannot be fused."""
        if not (self.arch.own_loss and self.labelled):
            return logits_of(call(self.network, ids, mask))
        labels, width = _labels(self.labelled, ids), ids.shape[1]
        count = (labels != IGNORED).sum()
        labels[0, 0] = labels[0, 0].where(count > 0, 0)  # a mean over no targets is not a number
        if self.arch.own_loss == "shifted":
            # It wants the last target as an input too. Where that has no room, it does without.
            size = width + self.arch.takes(width + 1)
            given = F.pad(labels, (1, 0), value=IGNORED)[:, :size]
            ids = torch.cat([ids, given[:, width:].clamp(min=0)], 1)
            labels = given[:, 1:]
        else:
            given = labels
        output = call(self.network, ids, mask, labels=given)
        logits = logits_of(output)
        plain = F.cross_entropy(
            logits[:, : labels.shape[1]].float().flatten(0, 1), labels.flatten()
        )
        self.further_losses["further"] = (output["loss"] - plain) * count
        if self.trace:
            self.trace.states = [states[:, :width] for states in self.trace.states]
        return logits[:, :width]

    def _run(
        self,
        layer: _Layer,
        is_recomputed: bool,
        may_skip: bool,
        forward: Callable[..., Any],
        *arguments: Any,
        **options: Any,
    ) -> Any:
        """Run one of its layers, while ZeRO holds that layer's weights whole."""

        def run(*arguments: Any) -> Any:
            weights = list(layer.parameters())
            function = compiled_anew(forward) if self.compiles else forward
            if may_skip and arguments and self.training:
                arguments = _Touch.apply(arguments[0], *weights), *arguments[1:]
            if is_recomputed and self.training:
                return checkpoint(partial(function, **options), *arguments, use_reentrant=False)
            with saved_by_reference(weights):
                return function(*arguments, **options)

        output = layer(run, *arguments)
        if self.trace:
            first = [] if self.trace.states else [next(iter([*arguments, *options.values()]))]
            self.trace.states += [*first, output if isinstance(output, Tensor) else output[0]]
        return output


def _labels(inputs: dict[str, Tensor], ids: Tensor) -> Tensor:
    """The target at each of the inputs' positions."""
    targets, wanted = inputs["targets"], inputs.get("wanted")
    positions = inputs["positions"][: len(targets)]
    if wanted is not None:
        positions = positions // wanted.shape[1] * ids.shape[1] + wanted.flatten()[positions]
    return torch.full_like(ids, IGNORED).put_(positions, targets)


def _set_dropout(network: Any, rate: float) -> None:
    """Give every dropout that its config names another rate, as a phase does."""
    keys = dropouts(network.config.to_dict())
    for holder in (network.config, *network.modules()):
        names = ["p"] if isinstance(holder, nn.Dropout) else [*keys, "dropout"]
        for name in names:
            if type(getattr(holder, name, None)) in (int, float):
                setattr(holder, name, rate)
