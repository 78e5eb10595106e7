"""The ways in which tags mark where an entity begins and ends."""

from collections.abc import Sequence

import regex

_OUTSIDE = ("O", "o", "0")
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
"""The IOBES letter for each letter of IOB, IOE, BILOU, BMES and BMEWO."""
_ROLE = f"(?P<role>[{''.join(_ROLES)}])"
_SPAN_TAG = regex.compile(rf"(?i){_ROLE}([-_](?P<type>.+))?|(?P<type>.+)[-_]{_ROLE}")


def as_iobes(names: Sequence[str]) -> dict[str, str]:
    """Each of a model's tags in the spelling that `seqeval` reads. The scheme is decided once."""
    inside = [name for name in names if name not in _OUTSIDE]
    matches = [match for match in map(_SPAN_TAG.fullmatch, inside) if match]
    can_span = any(match["type"] or match["role"] in "BbIi" for match in matches)
    marks_spans = can_span and 2 * len(matches) > len(inside)
    # Without prefixes, a run of one tag is an entity. Without O too, each word stands alone.
    role = "I" if marks_spans or len(inside) < len(names) else "S"
    tags = dict.fromkeys(_OUTSIDE, "O") | {name: f"{role}-{name}" for name in inside}
    if marks_spans:
        tags |= {m.string: f"{_ROLES[m['role'].upper()]}-{m['type'] or '_'}" for m in matches}
    return tags
