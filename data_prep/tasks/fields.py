"""One record of a task file as examples, by its fields' usual names."""

import ast
import json
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from data_prep.readers.base import find_name, listing
from data_prep.settings import DataSettings
from data_prep.tasks.settings import TaskSettings

_PAIRS = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")),
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")),
    *(("premise", "hypothesis"), ("#1 String", "#2 String")),
    *(("text", "text_pair"), ("question", "sentence")),
)
_PASSAGES = ("context", "article", "passage", "paragraph", "text")
_TEXTS = {
    "classify": ("text", "sentence", "review", "content", "comment_text", "tweet", "document"),
    "tag": ("tokens", "words", "text", "sentence"),
    "qa": _PASSAGES,
    "choice": _PASSAGES,
    "summarize": ("source", "article", "document", "text", "dialogue", "input"),
    "translate": ("source", "src", "text", "input"),
}
_LABELS = {
    "classify": (
        *("label", "labels", "gold_label", "quality", "is_duplicate", "class", "category"),
        *("sentiment", "intent", "target", "score"),
    ),
    "tag": ("ner_tags", "tags", "labels", "label"),
    "qa": ("answers", "answer"),
    "choice": ("answer", "label", "answerKey"),
    "summarize": ("target", "summary", "highlights", "abstract", "output", "answer"),
    "translate": ("target", "tgt", "translation", "output"),
}
_OPTIONS = ("options", "choices", "endings")
_ONE_OPTION = re.compile(r"(?i)(option|choice|ending)[ _-]?(\d+|[a-z])|[a-h]")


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
    """A name or several, the tags, each answer's [text, start], an option's index, or a target."""
    id: Any = None
    keys: list[str] = field(default_factory=list)
    """What the file calls each of the `options`, if it names them."""


@dataclass(frozen=True)
class Fields:
    """Its methods raise `ValueError` for a bad record."""

    data: DataSettings
    task: TaskSettings
    labelled: bool
    """Whether a label is needed."""

    @property
    def _name(self) -> str:
        return str(self.task.name)

    def _languages(self, side: int) -> list[str]:
        codes = self.task.languages[side : side + 1]
        return [name for code in codes for name in (code, f"translation.{code}")]

    @property
    def texts(self) -> tuple[str, ...]:
        if self.data.text_field != "text":
            return (self.data.text_field,)
        return (*self._languages(0), *_TEXTS[self._name])

    @property
    def headers(self) -> tuple[str, ...]:
        """The names by which a table's header is known."""
        if self.data.text_field != "text":
            return self.texts
        firsts = [first for first, _ in _PAIRS] if self._name == "classify" else []
        return (*self.texts, *firsts, *["question"] * (self._name == "choice"))

    def examples(self, record: dict[str, Any], place: str) -> Iterator[Example]:
        for inner, where in _flattened(record, place):
            example = Example(where, id=_get(inner, ("id", "idx")))
            try:
                getattr(self, f"_{self._name}")(inner, example)
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            yield example

    def _text(self, record: dict[str, Any], names: Sequence[str], key: str) -> str:
        return _as_text(_need(record, names, key), names)

    def _label(self, record: dict[str, Any]) -> Any:
        names = self.data.label_field or [*self._languages(1), *_LABELS[self._name]]
        value = _need(record, names, "label_field") if self.labelled else _get(record, names)
        if value != value or (isinstance(value, str) and not value.strip()):  # NaN, from pandas
            value = None
        if value is None and self.labelled and not self._may_be_empty:
            raise ValueError("its label is empty. Mend or remove the record.")
        return [] if value is None and self.labelled else value

    @property
    def _may_be_empty(self) -> bool:
        return self._name == "qa" or self.task.kind == "multi"

    def _classify(self, record: dict[str, Any], example: Example) -> None:
        pairs = (pair for pair in _PAIRS if all(_has(record, name) for name in pair))
        first, second = (
            next(pairs, (None, None)) if self.data.text_field == "text" else (None, None)
        )
        example.text = self._text(record, [first] if first else self.texts, "text_field")
        if second := self.data.pair_field or second:
            example.second = self._text(record, [second], "pair_field")
        if len(columns := self.data.label_field) > 1:
            if self.labelled or _has(record, columns[0]):
                values = (_need(record, [column], "label_field") for column in columns)
                example.label = dict(zip(columns, map(_as_name, values), strict=True))
        elif (label := self._label(record)) is not None:
            if isinstance(label := _parsed(label), str) and self.task.kind == "multi":
                label = re.split(r"\s*[,;|]\s*", label.strip())
            example.label = (
                list(map(_as_name, label)) if isinstance(label, list) else _as_name(label)
            )

    def _tag(self, record: dict[str, Any], example: Example) -> None:
        example.words = [
            _as_text(w, self.texts) for w in _as_list(_need(record, self.texts, "text_field"))
        ]
        example.text = " ".join(example.words)
        if not example.words:
            raise ValueError("it has no words")
        if (tags := self._label(record)) is not None:
            example.label = list(map(_as_name, _as_list(tags)))
            if len(example.label) != len(example.words):
                raise ValueError(f"it has {len(example.words)} words and {len(example.label)} tags")

    def _question(self, record: dict[str, Any]) -> str:
        return self._text(record, [self.data.pair_field or "question"], "pair_field")

    def _qa(self, record: dict[str, Any], example: Example) -> None:
        example.text = self._text(record, self.texts, "text_field")
        example.second = self._question(record)
        if (answers := _parsed(self._label(record))) is None:
            return
        if isinstance(answers, dict):  # as in `datasets`: a list of texts, and one of starts
            texts, starts = (_listed(answers.get(key, [])) for key in ("text", "answer_start"))
            pairs = list(zip(texts, starts + [None] * len(texts), strict=False))
        else:
            start = _get(record, ["answer_start"])
            given = (a if isinstance(a, dict) else {"text": a} for a in _listed(answers))
            pairs = [(each.get("text"), each.get("answer_start", start)) for each in given]
        example.label = [
            [_as_text(text, ["answer"]), int(start) if str(start).isdecimal() else 0]
            for text, start in pairs
            if text != "" and _get(record, ["is_impossible"]) is not True
        ]

    def _choice(self, record: dict[str, Any], example: Example) -> None:
        example.second = self._question(record)
        if self.data.text_field != "text" or any(_has(record, name) for name in self.texts):
            example.text = self._text(record, self.texts, "text_field")
        columns = self.data.options_field or [n for n in _OPTIONS if _has(record, n)][:1]
        columns = columns or list(filter(_ONE_OPTION.fullmatch, record)) or list(_OPTIONS[:1])
        values = [_need(record, [column], "options_field") for column in columns]
        options = _parsed(values[0]) if len(values) == 1 else values
        options = options.get("text", [*options.values()]) if isinstance(options, dict) else options
        while len(values) > 1 and options and options[-1] in ("", None):  # a row with fewer
            options.pop()
        if not isinstance(options, list) or len(options) < 2:
            raise ValueError("it needs two options or more. Set data.options_field.")
        example.options = [_as_text(option, columns) for option in options]
        if (answer := self._label(record)) is not None:
            example.label = _option(answer, example.options, by_number=_has(record, "label"))

    def _summarize(self, record: dict[str, Any], example: Example) -> None:
        example.text = self._text(record, self.texts, "text_field")
        if (target := self._label(record)) is not None:
            example.label = _as_text(target, self.data.label_field or ["target"])

    _translate = _summarize


def _flattened(record: dict[str, Any], place: str) -> Iterator[tuple[dict[str, Any], str]]:
    """SQuAD's and RACE's own files nest their questions."""
    if isinstance(record.get("questions"), list) and isinstance(record.get("options"), list):
        names = {"questions": "question", "options": "options", "answers": "answer"}
        lists = {
            one: record[all] for all, one in names.items() if isinstance(record.get(all), list)
        }
        for number in range(len(record["questions"])):
            own = {name: each[number] for name, each in lists.items() if number < len(each)}
            yield {"article": record.get("article")} | own, f"{place}, question {number + 1}"
        return
    for key, unit in (("data", "item"), ("paragraphs", "paragraph"), ("qas", "question")):
        if isinstance(items := record.get(key), list) and all(type(i) is dict for i in items):
            outer = {"context": record["context"]} if "context" in record else {}
            for number, item in enumerate(items, 1):
                yield from _flattened(outer | item, f"{place}, {unit} {number}")
            return
    yield record, place


_ABSENT = object()


def _get(record: dict[str, Any], names: Sequence[str], default: Any = None) -> Any:
    """The first of these fields that it has. A name may be a dotted path."""
    for name in names:
        value: Any = record
        for part in [name] if name in record else name.split("."):
            keys = list(value) if isinstance(value, dict) else []
            if (index := find_name(part, keys)) is None:
                break
            value = value[keys[index]]
        else:
            return value
    return default


def _has(record: dict[str, Any], name: str) -> bool:
    return _get(record, [name], _ABSENT) is not _ABSENT


def _need(record: dict[str, Any], names: Sequence[str], key: str) -> Any:
    if (value := _get(record, names, _ABSENT)) is _ABSENT:
        wanted = " or ".join(map(repr, names[:3]))
        raise ValueError(
            f"no field is named {wanted}; it has {listing([*record])}. Set data.{key}."
        )
    return value


def _as_text(value: Any, names: Sequence[str]) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    if type(value) not in (str, int, float):
        shown = json.dumps(value, default=str)[:40]
        raise ValueError(f"the field for {names[0]!r} holds {shown}, which is no text")
    return str(value)


def _as_name(value: Any) -> str:
    """The same whether it comes from JSON or a table: 1, 1.0 and "1.0" are all "1"."""
    if isinstance(value, bool) or str(value).lower() in ("true", "false"):
        return str(value).lower()
    name = unicodedata.normalize("NFC", _as_text(value, ["label"]).strip())
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", name)


def _parsed(value: Any) -> Any:
    """A table's cell may hold a list or an object, as JSON or as Python prints it."""
    if isinstance(value, str) and re.fullmatch(r"\[.*\]|\{.*\}", value.strip(), re.DOTALL):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_list(value: Any) -> list[Any]:
    return value.split() if isinstance(value := _parsed(value), str) else _listed(value)


def _option(answer: Any, options: list[str], by_number: bool) -> int:
    name = _as_name(answer)
    letters, numbers = [*string.ascii_uppercase], [*map(str, range(len(options)))]
    texts = [] if type(answer) is int or (by_number and name in numbers) else options
    for names, wanted in (
        (letters, name),
        (texts, answer),
        (numbers, name),
        (letters, name.upper()),
    ):
        if wanted in names[: len(options)]:
            return names.index(wanted)
    raise ValueError(
        f"the answer {name[:40]!r} is none of its {len(options)} options. "
        "Give a letter, a number from 0, or the option's text."
    )
