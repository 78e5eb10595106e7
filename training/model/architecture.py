"""A model's shape, from which follow its layers and its weights."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from data_prep.objectives.base import Vocabulary
from data_prep.tasks.base import EMBED, Head
from training.kernels.limits import FP8_GRAIN, fp8_refusal
from training.model import ends
from training.model.attention import CrossAttention, SelfAttention
from training.model.feedforward import FeedForward
from training.model.mixture import Mixture
from training.model.spec import Axis, LayerSpec, Sublayer, Weights, marked, norm_weights
from training.model.xlnet import RelativeAttention

Shapes = dict[str, tuple[int, ...]]
Stack = Literal["source", "encoder", "decoder"]
Sharing = Literal["all", "attention", "ffn", "none"]

LOW_FREQUENCY, HIGH_FREQUENCY = 1.0, 4.0
"""Llama 3 slows a rotation with fewer turns than the first in `rope_positions`, and keeps one with
more than the second. It blends those between."""
_SHARED = {"all": ("self", "ffn"), "attention": ("self",), "ffn": ("ffn",), "none": ()}
_SELF, _RELATIVE = SelfAttention(), RelativeAttention()
_CROSS, _FFN, _MIXTURE = CrossAttention(), FeedForward(), Mixture()
_remembered = lru_cache(32)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden: int
    heads: int
    ffn: int
    positions: int
    trained_len: int | None = None
    """The longest rows that its weights were trained on, where an export has recorded that."""
    dropout: float
    encoder_layers: int = 0
    decoder_layers: int = 0
    """Causal layers, which attend to the encoder if there is one."""
    pre_norm: bool = False
    """Normalise before each sublayer and after the stack; else after each and before the stack."""
    stack_norm: bool = True
    """Whether the stack as a whole has a norm."""
    embedding_norm: bool = False
    """A pre-norm stack's first norm acts on the embeddings themselves, and not on a copy."""
    rms_norm: bool = False
    """Norms only scale their input, and do not centre it."""
    biases: bool = True
    """Whether the norms and the layers' projections have biases."""
    qkv_bias: bool = False
    """Queries, keys and values have biases, even if nothing else has."""
    activation: str = "gelu"
    """One of `feedforward.ACTIVATIONS`."""
    gated: bool = False
    """The activation is multiplied by a second projection, as in SwiGLU and GeGLU."""
    ffn_dropout: bool = False
    """Dropout after the activation too."""
    experts: int = 0
    """Each layer has so many feed-forward layers of width `ffn`, and a router."""
    active_experts: int = 0
    """Those that a token goes through."""
    normalizes_gates: bool = False
    """Their outputs' weights are scaled to a sum of 1."""
    position_offset: int = 0
    """Unused rows at the start of a position table."""
    eps: float = 1e-5
    window: int | None = None
    """A local layer sees only so many tokens. A window drops the QKV bias, as in GPT-Neo."""
    global_every: int = 2
    """With a window, every so many layers, from the first, see all tokens. With 0, none does."""
    kv_heads: int | None = None
    """The heads of keys and values, where several query heads share one."""
    head_size: int | None = None
    """The width of a head, where the heads need not add up to `hidden`."""
    qk_norm: bool = False
    """Each head's queries and keys are normalised."""
    rope_base: float | None = None
    """The base of the rotary positions' wavelengths, in place of position embeddings."""
    local_rope_base: float | None = None
    """Another base for the local layers."""
    rope_factor: float | None = None
    """Llama 3's scaling: wavelengths above `rope_positions` are stretched so many times."""
    rope_positions: int | None = None
    buckets: int | None = None
    """T5's biases for so many ranges of distance, in place of position embeddings."""
    max_distance: int = 128
    """All greater distances share the last bucket."""
    tied: bool = True
    """Whether the token table is also the output projection."""
    embedding: int | None = None
    """The embeddings' own width, from which they are projected up."""
    share: Sharing = "none"
    """The sublayers whose weights serve all layers."""
    segment_types: int = 0
    masked_head: bool = False
    """A feed-forward layer and a norm before the output projection, and a bias after it."""
    pair_head: bool = False
    mean_pooling: bool = False
    """A sequence is classified by the mean of its states."""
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

    def for_vocabulary(self, vocabulary: Vocabulary) -> "Architecture":
        """With room for all of a tokenizer's pieces."""
        return replace(self, vocab_size=max(self.vocab_size, vocabulary.size))

    @property
    def outputs(self) -> int:
        """The outputs of a task's head; 0 if it has none."""
        return self.head.outputs if self.head else 0

    @property
    def embeds(self) -> bool:
        """Whether it gives one vector for a text, and has no head of any kind."""
        return bool(self.head and self.head.task == EMBED)

    @property
    def predicts_tokens(self) -> bool:
        return not (self.outputs or self.embeds)

    @property
    def gives_logits(self) -> bool:
        """Whether the states that it gives a task are its logits already."""
        return False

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
    def learns_positions(self) -> bool:
        """Whether it has a table of position embeddings."""
        return not (self.relative or self.rope_base or self.buckets)

    @property
    def length(self) -> int:
        """The longest sequence that it has learnt to read. Its `positions` may allow more."""
        return self.trained_len or self.positions

    def takes(self, length: int) -> bool:
        """Whether it can read a sequence of this length. Buckets reach any distance."""
        return length <= self.positions or bool(self.buckets)

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden // self.heads

    @property
    def query_width(self) -> int:
        """That of all heads' queries together."""
        return self.heads * self.head_width

    @property
    def key_width(self) -> int:
        """That of all heads' keys together, and of their values."""
        return (self.kv_heads or self.heads) * self.head_width

    @property
    def active_ffn(self) -> int:
        """The neurons that a token meets in a layer."""
        return self.ffn * (self.active_experts or 1)

    @property
    def groups_queries(self) -> bool:
        return self.key_width != self.query_width

    @property
    def has_qkv_bias(self) -> bool:
        return self.qkv_bias or (self.biases and not self.window)

    def is_local(self, layer: int) -> bool:
        return bool(self.window and (not self.global_every or layer % self.global_every))

    def reach(self, layer: int) -> int | None:
        """A layer sees the keys that are less far away than this; all of them if None."""
        if not (self.window and self.is_local(layer)):
            return None
        return self.window if self.decoder_layers else self.window // 2 + 1

    @property
    def takes_segments(self) -> bool:
        """Whether the model is given segment ids."""
        return self.segment_types > 1 or self.relative

    @property
    def pools_last_token(self) -> bool:
        """Whether a sequence is classified by its last token's state, and not its first's."""
        return bool(self.decoder_layers or self.relative)

    def layer(self, stack: Stack, number: int) -> LayerSpec:
        crossing = (_CROSS,) if stack == "decoder" and self.encoder_layers else ()
        last = _MIXTURE if self.experts else _FFN
        return LayerSpec(
            sublayers=(_RELATIVE if self.relative else _SELF, *crossing, last),
            reach=self.reach(number),
            rope_base=self.local_rope_base if self.is_local(number) else None,
            normalizes_input=self.embedding_norm and not number,
        )

    def layer_names(self, stack: Stack) -> list[str]:
        return [f"{stack}.{number}" for number in range(self.stacks[stack])]

    def layer_weight(self, stack: Stack, number: int, name: str) -> str:
        """The full name of what a layer knows as `name`."""
        own = f"{stack}.{number}.{name}"
        return own if own in self.weights else f"shared_{name}"

    def sublayers(self) -> list[tuple[Stack, int, Sublayer]]:
        return [
            (stack, number, sublayer)
            for stack, layers in self.stacks.items()
            for number in range(layers)
            for sublayer in self.layer(stack, number).sublayers
        ]

    def sublayer_weights(self, sublayer: Sublayer) -> Weights:
        """With its norm, by the names that its layer knows them by."""
        norm = norm_weights(f"{sublayer.name}_norm", Axis("hidden", self.hidden), self)
        return sublayer.weights(self) | norm

    @property
    @_remembered
    def weights(self) -> Weights:
        """All that it learns, by the names under which they are stored."""
        weights = ends.token_weights(self)
        for stack in self.stacks:
            own = ends.stack_weights(self, stack)
            weights |= marked(own, part="source" if stack == "source" else "body")
        weights |= ends.embedding_weights(self) | ends.head_weights(self)
        for stack, number, sublayer in self.sublayers():
            layer = "" if sublayer.name in _SHARED[self.share] else f"{stack}.{number}"
            prefix = f"{layer}." if layer else "shared_"
            for name, weight in self.sublayer_weights(sublayer).items():
                weights[prefix + name] = replace(
                    weight,
                    part="source" if stack == "source" else "body",
                    layer=layer,
                    sublayer=prefix + sublayer.name,
                    adapts_to_source=weight.adapts_to_source and layer == "encoder.0",
                )
        return weights

    def shapes(self) -> Shapes:
        return {name: weight.shape for name, weight in self.weights.items()}

    @property
    @_remembered
    def parameters(self) -> int:
        return sum(each.size for each in self.weights.values() if each.optimizer != "constant")

    @property
    def active_parameters(self) -> int:
        """Without the experts that a token does not go through."""
        idle = (each.size - each.active_size(self.active_experts) for each in self.weights.values())
        return self.parameters - sum(idle)

    @property
    def parameters_in_words(self) -> str:
        active = f" ({self.active_parameters:,} active)" if self.experts else ""
        return f"{self.parameters:,} parameters{active}"

    @property
    def further_losses(self) -> dict[str, float]:
        """The weight of each loss that it adds to its task's."""
        return {k: v for *_, each in self.sublayers() for k, v in each.further_losses.items()}

    @property
    def has_penalties(self) -> bool:
        """Whether those are means over all tokens, and no part of the loss that is reported."""
        return True

    def flops(self, seq_len: int, predicted: float) -> float:
        """Those of both passes for each token, of which a share is `predicted`.

        As is usual, causal attention counts in full and recomputing does not count.
        """
        shares = {"decoder": predicted} if self.encoder_layers else {}  # it reads the targets
        return ends.flops(self, predicted) + sum(
            sublayer.flops(self, seq_len, shares.get(stack, 1))
            for stack, _, sublayer in self.sublayers()
        )

    def layout_problem(self, workers: int, precision: str) -> str | None:
        """A message, if so many tensor-parallel workers cannot train it in this precision."""
        problem = self.split_problem(workers)
        return problem or (self.fp8_problem(workers) if precision == "fp8" else None)

    def fp8_problem(self, workers: int) -> str | None:
        """A message, if one of so many tensor-parallel workers' parts does not suit FP8."""
        if self.experts:
            return fp8_refusal("the grouped products of a mixture of experts have no FP8 kernel")
        widths = {
            "model.hidden": (self.hidden, 1),
            "model.ffn": (self.ffn, workers),
            "the width of all heads' queries": (self.query_width, workers),
            "the width of all heads' keys": (self.key_width, workers),
        }
        for name, (size, parts) in widths.items():
            if size % (FP8_GRAIN * parts):
                split = f" with cluster.tensor_parallel={parts}" if parts > 1 else ""
                needed = f"a multiple of {FP8_GRAIN * parts}{split}"
                return fp8_refusal(f"{name} must be {needed}, and it is {size}")
        return None

    def split_problem(self, workers: int) -> str | None:
        """A message, if tensor parallelism cannot split it over so many workers."""
        if workers == 1:
            return None
        key = f"cluster.tensor_parallel={workers}"
        if self.relative:
            return f"{key} does not work for XLNet, whose attention is not split. Use train.zero=3."
        sizes = {"heads": self.heads, "kv_heads": self.kv_heads or self.heads, "ffn": self.ffn}
        for name, size in sizes.items():
            if size % workers:
                return (
                    f"{key} must divide model.{name}={size}, since each worker takes an equal part."
                )
        if (workers - 1) * -(-self.vocab_size // workers) >= self.vocab_size:
            return f"{key} is too many workers for a vocabulary of {self.vocab_size:,} pieces."
        return None
