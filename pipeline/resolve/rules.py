"""The rules by which a new model and its training follow from a width and a number of tokens.

They were fitted on small runs, and are bent to meet nanochat's and OLMo's choices at large sizes.
"""

import math
from typing import Any

Keys = dict[str, Any]

WIDTHS = (
    *(*range(16, 64, 8), *range(64, 128, 16), *range(128, 256, 32), *range(256, 1024, 64)),
    *(*range(1024, 2048, 128), *range(2048, 4096, 256), *range(4096, 16385, 1024)),
)
DEPTH_POWER = 0.85
"""The layers of published models grow with about this power of their width."""
_SMALL_TOKENS = 5e7


def shape(width: int, is_gated: bool) -> Keys:
    """From 2 layers at a width of 128 to about Llama's depths at its widths."""
    heads = math.ceil(width / (32 if width < 256 else 64 if width < 2048 else 128))
    grain = 8 if width < 256 else 64 if width < 2048 else 256
    return {
        "model.hidden": width,
        "model.layers": max(2, round((width / 64) ** DEPTH_POWER)),
        "model.heads": max(n for n in range(1, heads + 1) if not width % (2 * n)),
        "model.ffn": grain * math.ceil(width * (8 / 3 if is_gated else 4) / grain),
    }


def rows(width: int) -> Keys:
    """The vocabulary and the row length. A wider model can use more of both."""
    return {
        "tokenizer.vocab_size": min(65_536, 1024 * round(1.6 * width**0.5)),
        "data.seq_len": min(4096, max(128, 1 << round(math.log2(1.25 * width)))),
    }


def tokens_for(parameters: int, most: float) -> float:
    """The tokens that make the best use of the arithmetic, for the parameters in the layers.

    Well before the `most` that the text can give, a wider model gains more than another pass.
    """
    return min(22 * parameters, 0.7 * most)


def most_parameters(text_tokens: float) -> float:
    """Layers with more than these learn no more from so little text."""
    return 2 * text_tokens


def batch_tokens(tokens: float, width: int) -> float:
    """nanochat's rule holds from about 10 billion tokens.

    A model that is wide for its tokens, as on scarce text, needs more, while 500 steps are left.
    """
    small, nanochat = 1536 * (tokens / 2e6) ** 0.75, 450_000 * (tokens / 1.3e9) ** 0.383
    return max(min(small, nanochat), min(16 * width, tokens / 500))


def rate(known_rate: float, known_width: int, width: int) -> float:
    return known_rate * (known_width / width) ** 0.5


def beyond_small(tokens: float) -> Keys:
    """A long run needs no help to start, and its large batches take the usual momenta."""
    if tokens <= _SMALL_TOKENS:
        return {}
    unaided = {"train.locality_share": 0.0, "train.softmax_stride": 1}
    return unaided | {"train.muon_momentum": 0.95, "train.beta1": 0.8, "train.beta2": 0.95}


def warmup_steps(steps: int) -> int:
    return min(max(30, steps // 50), steps // 10, 2000)


def weight_decay(lr: float, steps: int, passes: float) -> float:
    """At the peak rate, the weights forget by a factor of e in a run, or in each of its passes."""
    return max(1, passes) / (lr * steps)
