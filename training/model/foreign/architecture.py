"""What is known of a `transformers` model once it has been probed. It needs no torch."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from data_prep.objectives.base import Vocabulary
from training.kernels.limits import FP8_GRAIN
from training.model import ends
from training.model.architecture import Architecture, Stack
from training.model.foreign.code import Code
from training.model.spec import Axis, Weight, Weights


@dataclass(frozen=True, kw_only=True)
class ForeignArchitecture(Architecture):
    """The inherited sizes say what its config does, and serve estimates and checks."""

    config: str
    """As JSON."""
    class_name: str
    code: Code | None = None
    declared: tuple[tuple[str, Weight], ...] = field(default=(), hash=False)
    layer_list: str = ""
    """The name of the module that holds its layers, unless it calls none of them as a whole."""
    copies: tuple[tuple[str, str], ...] = ()
    """Further names of weights, which `transformers` does not tie by itself when it loads them."""
    logit_scale: float | None = None
    """The logits are its output projection's times this. If None, it must compute them itself."""
    own_loss: Literal["shifted", "aligned"] | None = None
    """Where its loss is more than the cross-entropy: how it takes labels beside its inputs."""
    is_new: bool = False
    """Whether it is made from a config alone, so that its vocabulary is the tokenizer's."""
    overrules_tokenizer: bool = False
    """Whether `AutoTokenizer` takes a class of its own for this type of model."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ForeignArchitecture":
        declared = tuple(
            (name, Weight(**each | {"axes": tuple(Axis(*axis) for axis in each["axes"])}))
            for name, each in stored["declared"]
        )
        code, copies = stored["code"] and Code(*stored["code"]), map(tuple, stored["copies"])
        fields: dict[str, Any] = {"declared": declared, "code": code, "copies": tuple(copies)}
        return cls(**stored | fields)

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of its config."""
        return json.loads(self.config) | {"vocab_size": self.vocab_size}

    def for_vocabulary(self, vocabulary: Vocabulary) -> Architecture:
        if not self.is_new:
            return super().for_vocabulary(vocabulary)
        tokens = {"bos": vocabulary.bos, "eos": vocabulary.eos, "pad": vocabulary.pad}
        config = self.settings | {f"{name}_token_id": token for name, token in tokens.items()}
        return replace(self, vocab_size=vocabulary.size, config=json.dumps(config))

    @cached_property
    def weights(self) -> Weights:
        def sized(axis: Axis) -> Axis:
            return axis._replace(size=self.vocab_size) if axis.name == "vocabulary" else axis

        own = {name: replace(w, axes=tuple(map(sized, w.axes))) for name, w in self.declared}
        return own | ends.projection_weights(self)

    def layer_names(self, stack: Stack) -> list[str]:
        return [f"{self.layer_list}.{number}" for number in range(self.stacks[stack])]

    @property
    def gives_logits(self) -> bool:
        return not self.logit_scale

    @property
    def further_losses(self) -> dict[str, float]:
        return {"further": 1} if self.own_loss else {}

    @property
    def has_penalties(self) -> bool:
        return False

    def flops(self, seq_len: int, predicted: float) -> float:
        """As if each token met every weight of the layers, and each layer had attention."""
        weights = sum(weight.size for weight in self.weights.values() if weight.is_freed)
        attending = 12 * sum(self.stacks.values()) * self.query_width * seq_len
        return 6 * weights + attending + ends.flops(self, predicted if self.logit_scale else 1)

    def fp8_problem(self, workers: int) -> str | None:
        """Any other of its widths that does not suit FP8 only keeps some projections in bf16."""
        return super().fp8_problem(1) if self.hidden % FP8_GRAIN else None

    def split_problem(self, workers: int) -> str | None:
        if workers == 1:
            return None
        return (
            f"cluster.tensor_parallel={workers} does not work for {self.class_name}: tensor "
            "parallelism splits only Lacuna's own families. Use train.zero=3."
        )
