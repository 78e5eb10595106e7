"""Decides which documents are dropped.

Those in `FILTERS` see every document that is not empty, and have their keys in `data`. Those in
`RULES` apply only if `data.filters` names them. To add one, write its class and list it there.
"""

from typing import Any

from pydantic import ValidationError

from data_prep.filters.addresses import MaskAddresses, UrlBlocklist
from data_prep.filters.base import Filter, Rule, UsersRule
from data_prep.filters.basic import Length, Repetition
from data_prep.filters.classifier import Classifier
from data_prep.filters.quality import C4, FineWeb, GopherQuality, GopherRepetition

FILTERS: dict[str, type[Filter]] = {"length": Length, "repetition": Repetition}
"""In the order in which they see a document. The first reason to drop it counts."""

RULES: dict[str, type[Rule]] = {
    "url_blocklist": UrlBlocklist,
    "gopher_repetition": GopherRepetition,
    "gopher_quality": GopherQuality,
    "c4": C4,
    "fineweb": FineWeb,
    "mask_addresses": MaskAddresses,
    "classifier": Classifier,
}


def rule_of(entry: Any) -> Rule:
    """The rule for an entry of `data.filters`: a name, or its settings with that `name`.

    Raises `ValueError`, with a message that goes on from "it".
    """
    keys = entry if isinstance(entry, dict) else {"name": entry}
    name = str(keys.get("name"))
    kind = UsersRule if ".py:" in name else RULES.get(name)
    if not kind:
        raise ValueError(
            f"should list names or {{name: NAME, SETTING: VALUE}}. The names are "
            f"{', '.join(RULES)}, or file.py:function"
        )
    try:
        return kind.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0]
        if first["type"] == "extra_forbidden":
            known = ", ".join(key for key in kind.model_fields if key != "name") or "none"
            raise ValueError(f"has {name}, which has no setting {key}. It has {known}") from None
        message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        message = "must be given" if first["type"] == "missing" else message
        raise ValueError(f"has {name}, whose {key} {message}") from None
