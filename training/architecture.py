"""A model's shape, and the name and size of each of its weights."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from data_prep.tasks.head import Head

Shapes = dict[str, tuple[int, ...]]
Stack = Literal["source", "encoder", "decoder"]
Sharing = Literal["all", "attention", "ffn", "none"]

_SHARED = {"all": ("self", "ffn"), "attention": ("self",), "ffn": ("ffn",), "none": ()}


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
    """Normalise before each sublayer and after the stack; else after each and before the stack."""
    stack_norm: bool = True
    """Whether the stack as a whole has a norm."""
    activation: str = "gelu"
    """As `transformers` names it: `gelu`, or `gelu_new` for the tanh approximation."""
    ffn_dropout: bool = False
    """Dropout after the activation too."""
    position_offset: int = 0
    """Unused rows at the start of a position table."""
    eps: float = 1e-5
    window: int | None = None
    """Every second layer sees only so many tokens, and no layer has a QKV bias."""
    embedding: int | None = None
    """The embeddings' own width, from which they are projected up."""
    share: Sharing = "none"
    """The sublayers whose weights serve all layers."""
    segment_types: int = 0
    masked_head: bool = False
    """A feed-forward layer and a norm before the output projection, and a bias after it."""
    pair_head: bool = False
    relative: bool = False
    """XLNet's attention, in place of position embeddings."""
    head: Head | None = None
    source_layers: int = 0
    """A small encoder with a vocabulary of its own, in place of the encoder's token table."""
    source_vocab_size: int = 0
    projection: int | None = None
    """A teacher's width, to which a student of another width maps its states. Never exported."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Architecture":
        head = stored.get("head")
        if head:
            stored = stored | {"head": Head(**head | {"labels": tuple(head["labels"])})}
        return cls(**stored)

    @property
    def outputs(self) -> int:
        """The outputs of a task's head; 0 if the model has its vocabulary projection instead."""
        return self.head.outputs if self.head else 0

    @property
    def stacks(self) -> dict[Stack, int]:
        layers: dict[Stack, int] = {
            "source": self.source_layers,
            "encoder": self.encoder_layers,
            "decoder": self.decoder_layers,
        }
        return {stack: count for stack, count in layers.items() if count}

    @property
    def position_rows(self) -> int:
        return self.positions + self.position_offset

    @property
    def takes_segments(self) -> bool:
        """Whether the model is given segment ids."""
        return self.segment_types > 1 or self.relative

    @property
    def pools_last_token(self) -> bool:
        """Whether a sequence is classified by its last token's state, and not its first's."""
        return bool(self.decoder_layers or self.relative)

    def is_shared(self, name: str) -> bool:
        return name.startswith(_SHARED[self.share])

    def layer_weight(self, stack: Stack, layer: int, name: str) -> str:
        """The full name of what a layer knows as `name`."""
        return f"shared_{name}" if self.is_shared(name) else f"{stack}.{layer}.{name}"

    def outer_shapes(self) -> Shapes:
        """The weights that no one layer owns. `tokens` is also the output projection."""
        hidden = self.hidden
        width = self.embedding or hidden
        shapes: Shapes = {"tokens": (self.vocab_size, width)}
        for stack in self.stacks:
            if not self.relative:
                shapes[f"{stack}_positions"] = (self.position_rows, width)
            if self.stack_norm:
                shapes |= _norm(f"{stack}_norm", width)
            block = self._block_shapes(stack)
            shapes |= {f"shared_{name}": block[name] for name in block if self.is_shared(name)}
        if self.segment_types:
            shapes["segments"] = (self.segment_types, width)
        if self.embedding:
            shapes |= _linear("embedding_up", width, hidden)
        if self.masked_head:
            shapes |= _linear("head", hidden, width) | _norm("head_norm", width)
        if self.masked_head or (self.relative and not self.outputs):
            shapes["output_bias"] = (self.vocab_size,)
        if self.pair_head:
            shapes |= _linear("pooler", hidden, hidden) | _linear("pair", hidden, 2)
        if self.source_layers:
            shapes["source_tokens"] = (self.source_vocab_size, width)
        if self.projection:
            shapes["projection_weight"] = (self.projection, hidden)
        shapes |= self._head_shapes()
        if self.relative:
            shapes["query"] = (hidden,)
        return shapes

    def _head_shapes(self) -> Shapes:
        if not (self.head and self.outputs):
            return {}
        shapes = _linear("pooler", self.hidden, self.hidden) if self.head.pooler else {}
        shapes |= _linear("task", self.hidden, self.outputs)
        return {name: s for name, s in shapes.items() if self.head.bias or name != "task_bias"}

    def layer_shapes(self, stack: Stack) -> Shapes:
        block = self._block_shapes(stack)
        return {name: shape for name, shape in block.items() if not self.is_shared(name)}

    def _block_shapes(self, stack: Stack) -> Shapes:
        hidden = self.hidden
        shapes: Shapes = {}
        if self.relative:
            for name, parts in {"q": 1, "kv": 2, "r": 1, "out": 1}.items():
                shapes[f"self_{name}_weight"] = (parts * hidden, hidden)
            for name in ("content", "position", "segment"):
                shapes[f"self_{name}_bias"] = (hidden,)
            shapes["self_segments"] = (2, hidden)
        else:
            shapes = _linear("self_qkv", hidden, 3 * hidden) | _linear("self_out", hidden, hidden)
        if self.window:
            del shapes["self_qkv_bias"]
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
            for name, shape in self.layer_shapes(stack).items()
        }

    @property
    def parameters(self) -> int:
        def count(shapes: Shapes) -> int:
            return sum(map(math.prod, shapes.values()))

        layers = sum(n * count(self.layer_shapes(stack)) for stack, n in self.stacks.items())
        return count(self.outer_shapes()) + layers


def is_norm_or_bias(name: str) -> bool:
    return name.endswith(("bias", "norm_weight"))


def is_layer_matrix(name: str) -> bool:
    in_layer = "." in name or name.startswith("shared_")
    return in_layer and name.endswith("_weight") and not is_norm_or_bias(name)


def learns_first(name: str) -> bool:
    """Whether a weight is trained in the first of the two steps that fit a new source encoder."""
    return name.startswith(("source", "encoder.0.self_qkv")) or name.endswith("_positions")


def matrices_in(name: str) -> int:
    """How many projections a weight holds, one after another."""
    return 3 if "_qkv_" in name else 2 if "_kv_" in name else 1


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}_weight": (outputs, inputs), f"{name}_bias": (outputs,)}


def _norm(name: str, size: int) -> Shapes:
    return {f"{name}_weight": (size,), f"{name}_bias": (size,)}
