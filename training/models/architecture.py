"""A model's shape, and the name and size of each of its weights."""

import math
from dataclasses import dataclass
from typing import Literal

Shapes = dict[str, tuple[int, ...]]
Stack = Literal["encoder", "decoder"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden: int
    heads: int
    ffn: int
    positions: int
    dropout: float
    encoder_layers: int = 0
    decoder_layers: int = 0
    """Causal layers, which attend to the encoder if there is one."""
    pre_norm: bool = False
    """Norms before each sublayer and after the stack, not after each and before the stack."""
    gelu: Literal["none", "tanh"] = "none"
    """GELU's approximation."""
    ffn_dropout: bool = False
    """Dropout after the activation too."""
    position_offset: int = 0
    """Unused rows at the start of a position table."""
    eps: float = 1e-5

    @property
    def stacks(self) -> dict[Stack, int]:
        layers: dict[Stack, int] = {"encoder": self.encoder_layers, "decoder": self.decoder_layers}
        return {stack: count for stack, count in layers.items() if count}

    def outer_shapes(self) -> Shapes:
        """The weights outside the blocks. `tokens` is also the output projection."""
        shapes: Shapes = {"tokens": (self.vocab_size, self.hidden)}
        for stack in self.stacks:
            shapes[f"{stack}_positions"] = (self.positions + self.position_offset, self.hidden)
            shapes |= _norm(f"{stack}_norm", self.hidden)
        return shapes

    def block_shapes(self, stack: Stack) -> Shapes:
        hidden = self.hidden
        shapes = _linear("self_qkv", hidden, 3 * hidden) | _linear("self_out", hidden, hidden)
        shapes |= _norm("self_norm", hidden)
        if stack == "decoder" and self.encoder_layers:
            shapes |= _linear("cross_q", hidden, hidden) | _linear("cross_kv", hidden, 2 * hidden)
            shapes |= _linear("cross_out", hidden, hidden) | _norm("cross_norm", hidden)
        shapes |= _linear("ffn_in", hidden, self.ffn) | _linear("ffn_out", self.ffn, hidden)
        return shapes | _norm("ffn_norm", hidden)

    def shapes(self) -> Shapes:
        return self.outer_shapes() | {
            f"{stack}.{layer}.{name}": shape
            for stack, layers in self.stacks.items()
            for layer in range(layers)
            for name, shape in self.block_shapes(stack).items()
        }

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))


def is_norm_or_bias(name: str) -> bool:
    return name.endswith(("bias", "norm_weight"))


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}_weight": (outputs, inputs), f"{name}_bias": (outputs,)}


def _norm(name: str, size: int) -> Shapes:
    return {f"{name}_weight": (size,), f"{name}_bias": (size,)}
