"""Prints the reference page of recipe keys, from the settings that declare them."""

from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from data_prep.filters import RULES
from pipeline.recipe.schema import SECTIONS, Recipe
from training.families import FAMILIES

_HEAD = """# Recipe keys

```sh
lacuna plan bart-tiny train.steps=200 model.layers=4
```

That checks a recipe with two of its keys changed, and trains nothing. The defaults below hold where
no [recipe](usage.md) sets a key, and Lacuna does not [choose](choices.md) it. This page is made by
`python -m pipeline.recipe.reference`.
"""


def _default(field: FieldInfo) -> str:
    return "null" if field.default is None else str(field.default).lower()


def _meaning(field: FieldInfo) -> str:
    meaning = " ".join((field.description or "").split())
    values = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    choices = [f"`{value}`" for value in values]
    if not all(choice in meaning for choice in choices):
        meaning += f" One of {', '.join(choices)}."
    return meaning


def _keys(kind: type[BaseModel]) -> dict[str, FieldInfo]:
    return {name: field for name, field in kind.model_fields.items() if field.description}


def _table(keys: dict[str, FieldInfo], prefix: str = "") -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in keys.items():
        shown = "" if field.is_required() else f"`{_default(field)}`"
        lines.append(f"| `{prefix}{name}` | {shown} | {_meaning(field)} |")
    return "\n".join(lines) + "\n"


def _objectives() -> Iterator[str]:
    """A section for each objective. A key is described where it first has its meaning."""
    described: set[tuple[str, str | None]] = set()
    for kind in dict.fromkeys(family.objectives[0] for family in FAMILIES.values()):
        own = ", ".join(name for name, f in FAMILIES.items() if f.objectives[0] is kind)
        others = ", ".join(name for name, f in FAMILIES.items() if kind in f.objectives[1:])
        text = f"## objective.name: {kind.model_fields['name'].default}\n\nThe default of {own}"
        text += f"; it also fits {others}." if others else "."
        keys = _keys(kind)
        new = {name: f for name, f in keys.items() if (name, f.description) not in described}
        described |= {(name, field.description) for name, field in new.items()}
        known = [f"`objective.{name}={_default(f)}`" for name, f in keys.items() if name not in new]
        if known:
            text += f" It takes some of the keys above, with the defaults {', '.join(known)}."
        yield f"{text}\n\n{_table(new, 'objective.')}" if new else f"{text}\n"


def page() -> str:
    parts = [_HEAD, _table(_keys(Recipe))]
    parts += [f"## {name}\n\n{_table(_keys(kind), f'{name}.')}" for name, kind in SECTIONS.items()]
    parts += _objectives()
    for name, rule in RULES.items():
        english = " It is made for English." if rule.for_english else ""
        parts.append(f"## data.filters: {name}\n\n{rule.__doc__}{english}\n\n{_table(_keys(rule))}")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
