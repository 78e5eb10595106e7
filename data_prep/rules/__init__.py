"""The quality rules that `data.filters` can name.

To add one, write a `Rule` in a file of its own and add a line to `RULES`.
"""

from typing import Any

from pydantic import ValidationError

from data_prep.rules.addresses import MaskAddresses
from data_prep.rules.base import Rule
from data_prep.rules.blocklist import UrlBlocklist
from data_prep.rules.c4 import C4
from data_prep.rules.custom import UsersRule
from data_prep.rules.fineweb import FineWeb
from data_prep.rules.gopher_quality import GopherQuality
from data_prep.rules.gopher_repetition import GopherRepetition

RULES: dict[str, type[Rule]] = {
    "url_blocklist": UrlBlocklist,
    "gopher_repetition": GopherRepetition,
    "gopher_quality": GopherQuality,
    "c4": C4,
    "fineweb": FineWeb,
    "mask_addresses": MaskAddresses,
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
