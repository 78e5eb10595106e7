"""An example, and the choice of the fields that a file's examples are read from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from data_prep.errors import InputError
from data_prep.readers.base import find_name, listing
from data_prep.tasks.cells import as_text, is_blank

Values = dict[str, Any]
"""One record's fields."""

_ABSENT = object()


@dataclass
class Example:
    place: str
    """Its file and line."""
    text: str = ""
    """The text, the passage or the source; for `tag`, the `words` with spaces between them."""
    second: str | None = None
    """The pair's other text, or the question."""
    words: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    label: Any = None
    """A name or several, the tags, each answer's [text, start], an option's index, or a target
    text or several. None if it has no gold label."""
    id: Any = None
    keys: list[str] = field(default_factory=list)
    """What the file calls each of the `options`, if it names them."""


def get(values: Values, name: str, default: Any = None) -> Any:
    """A field's value. The name may be a dotted path, and may differ in letter case."""
    if name in values:
        return values[name]
    value: Any = values
    for part in name.split("."):
        keys = list(value) if isinstance(value, dict) else []
        index = find_name(part, keys)
        if index is None:
            return default
        value = value[keys[index]]
    return value


def has(values: Values, name: str) -> bool:
    return get(values, name, _ABSENT) is not _ABSENT


class Fields:
    """Chooses each field once, from all of a file's records, and then reads it from each.

    A field is known by its key in the recipe's `data` section, such as `text_field`.
    """

    def __init__(self, url: str, records: Sequence[Values], wants_labels: bool = True) -> None:
        self._wants_labels = wants_labels
        self.chosen: dict[str, list[str]] = {}
        self._url = url
        self._records = records
        self._shapes = list({tuple(values): values for values in records}.values())

    @property
    def names(self) -> list[str]:
        """All that the file has."""
        return list(dict.fromkeys(name for values in self._shapes for name in values))

    def exists(self, name: str) -> bool:
        return any(has(values, name) for values in self._shapes)

    def is_filled(self, name: str) -> bool:
        return self.exists(name) and not all(is_blank(get(each, name)) for each in self._records)

    def choose(
        self, key: str, given: Sequence[str], *usual: Sequence[str], required: bool = True
    ) -> None:
        """Take the `given` fields, or the only one that the file has of a group of `usual` names.

        A later group counts only where the file has no name of an earlier one.
        """
        if key == "label_field" and not self._wants_labels:
            return
        if given:
            self.chosen[key] = list(given)
            return
        for names in usual:
            present = list(filter(self.exists, names))
            if present:
                first, *others = list(filter(self.is_filled, present)) or present
                rivals = [name for name in others if not self._are_equal(first, name)]
                if rivals:
                    raise self._ambiguity(key, [first, *rivals])
                self.chosen[key] = [first]
                return
        if required:  # each record is then reported as lacking it
            self.chosen[key] = [next(names[0] for names in usual if names)]

    def _ambiguity(self, key: str, names: list[str]) -> InputError:
        return InputError(
            f"{self._url}: each of {listing(names)} may be the {key.removesuffix('_field')}. "
            f"Set {' or '.join(f'data.{key}={name}' for name in names)}."
        )

    def _are_equal(self, one: str, other: str) -> bool:
        return all(get(values, one) == get(values, other) for values in self._records)

    def values(self, values: Values, key: str) -> list[Any]:
        """What a record holds in each of the fields that were chosen for the key."""
        found = []
        for name in self.chosen.get(key, ()):
            found.append(get(values, name, _ABSENT))
            if found[-1] is _ABSENT:
                raise ValueError(
                    f"no field is named {name!r}; it has {listing([*values])}. Set data.{key}."
                )
        return found

    def text(self, values: Values, key: str) -> str:
        """Empty where the value is missing, or no field was chosen."""
        value = next(iter(self.values(values, key)), None)
        text = "" if is_blank(value) else as_text(value, self.chosen[key][0])
        return text if text.strip() else ""
