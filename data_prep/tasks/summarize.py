"""`summarize`: the model writes a target text for a source text."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from data_prep.errors import InputError
from data_prep.tasks.base import NO_LABEL, LabelReader, Task
from data_prep.tasks.cells import as_list, as_text, is_blank, is_text_list, parsed
from data_prep.tasks.fields import Example, Fields, Values
from data_prep.tasks.labels import Labels
from data_prep.tasks.rows import Encoded, Encoder, Part


class Summarize(Task):
    seq_len = 512
    batch_size = 8
    texts: ClassVar[tuple[str, ...]] = (
        "source",
        "article",
        "document",
        "text",
        "dialogue",
        "input",
    )
    labels: ClassVar[tuple[str, ...]] = (
        "target",
        "summary",
        "highlights",
        "abstract",
        "output",
        "answer",
    )
    writes = True
    scores: ClassVar[tuple[str, ...]] = ("rougeL", "rouge1", "rouge2", "rougeLsum")

    @property
    def headers(self) -> tuple[str, ...]:
        return tuple(self.given_text) or (*self._language_fields(0), *self.texts)

    def _language_fields(self, side: int) -> list[str]:
        """The names that `task.languages` gives the source's field (0) or the target's (1)."""
        codes = self.settings.languages[side : side + 1]
        return [name for code in codes for name in (code, f"translation.{code}")]

    def choose_fields(self, fields: Fields) -> None:
        fields.choose("text_field", self.given_text, self._language_fields(0), self.texts)
        fields.choose("label_field", self.data.label_field, self._language_fields(1), self.labels)

    def example(self, place: str, values: Values, fields: Fields) -> Example | None:
        text = fields.text(values, "text_field")
        return Example(place, text) if text else None

    def raw_label(self, example: Example, values: Values, fields: Fields) -> Any:
        """Several fields in `data.label_field` give a list, as one field may."""
        cells = fields.values(values, "label_field")
        if len(cells) > 1:
            return [as_text(cell, "target") for cell in cells if not is_blank(cell)]
        target = super().raw_label(example, values, fields)
        return target if is_text_list(target) else as_text(target, "target")

    def label_reader(self, examples: Sequence[Example], known: Sequence[str]) -> LabelReader:
        references = self.settings.references
        cells_are_lists = all(is_text_list(parsed(example.label)) for example in examples)

        def read(example: Example) -> Any:
            texts = as_list(parsed(example.label) if cells_are_lists else example.label)
            if not "".join(texts).strip():
                raise ValueError(NO_LABEL)
            if len(texts) > 1 and references is None:
                raise InputError(
                    f"{example.place}: its target is a list of {len(texts)} texts. Set "
                    "task.references=true if each is a reference of its own, or "
                    "task.references=false if they are the sentences of one."
                )
            return [text for text in texts if text.strip()] if references else "\n".join(texts)

        return read

    @staticmethod
    def rows(encoder: Encoder, item: Encoded, labels: Labels | None) -> Iterator[Part]:
        """In training, each of several references gives a row."""
        room = encoder.room(1, taken=encoder.target_len if encoder.one_stack else 0)
        source = encoder.input_layout.join(encoder.truncated(item, item.text.ids, room)).ids
        if not labels:
            yield Part(item.number, {"original": source})
            return
        for target in encoder.encode(as_list(item.example.label), encoder.layout):
            ids = encoder.target(encoder.truncated(item, target.ids, encoder.target_room))
            yield Part(item.number, {"original": source, "target": ids})
