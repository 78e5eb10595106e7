"""All that a layer is given beside its input and its weights."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from training.kernels.flash import Documents
from training.kernels.packing import Packing
from training.kernels.rotary import Rotation
from training.model.architecture import Architecture
from training.model.spec import LayerSpec
from training.model.xlnet import Relative
from training.parallel.tensor import ALONE, TensorGroup
from training.parallel.tokens import UNSHARED, TokenGroup


class KVCache(NamedTuple):
    """What a decoder layer keeps from one generated token to the next."""

    extend: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """Appends new keys and values, and returns all of them."""
    encoded: list[Tensor]
    """The encoder's keys and values, once they are computed."""


class Context(NamedTuple):
    """A mask is [batch, 1, 1, keys] and true at each token, or it is added to the scores."""

    arch: Architecture
    layer: LayerSpec
    dropout: float = 0
    group: TensorGroup = ALONE
    """The workers among which the heads and the feed-forward layer are split."""
    causal: bool = False
    mask: Tensor | None = None
    encoded: Tensor | None = None
    encoded_mask: Tensor | None = None
    keys: Tensor | None = None
    """The states to attend to, where they are not the layer's own input."""
    documents: Documents | None = None
    """Attention stops at their borders."""
    rotation: Rotation | None = None
    key_rotation: Rotation | None = None
    """That of `keys`."""
    relative: Relative | None = None
    packing: Packing | None = None
    """How the layer's input is packed."""
    key_packing: Packing | None = None
    """How `keys` or `encoded` is packed."""
    real: Tensor | None = None
    """The [batch, length] tokens that are not padding, if further losses are wanted."""
    cache: KVCache | None = None
    fp8: bool = False
    """Whether its projections multiply in FP8."""
    row: TokenGroup = UNSHARED
    """The workers that each hold a stretch of the rows. `mask` and `documents` are the whole's."""
    experts: TokenGroup = UNSHARED
    """The workers among which the experts are spread."""
    recomputes_experts: bool = False
    """Whether they are spread, in a layer that does not run again as a whole."""
