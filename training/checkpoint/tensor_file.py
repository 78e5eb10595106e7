"""The header of a safetensors file, so that its tensors can be written one after another.

The `safetensors` library writes only tensors that are all in memory at once.
"""

import json
import math
from collections.abc import Mapping, Sequence


def header(
    shapes: Mapping[str, Sequence[int]],
    metadata: Mapping[str, str],
    integers: str = "",
    align: int = 8,
) -> bytes:
    """The bytes before these tensors' values, which are F32 but for the U32 `integers`."""
    entries: dict[str, object] = {}
    offset = 0
    for name, shape in shapes.items():
        end = offset + 4 * math.prod(shape)
        dtype = "U32" if name == integers else "F32"
        entries[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries | {"__metadata__": metadata}, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % align)
    return len(text).to_bytes(8, "little") + text
