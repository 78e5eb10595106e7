"""`tag`: each word of a sentence gets a label."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from data_prep.readers import formats
from data_prep.readers.base import NoTextError
from data_prep.tasks import conll
from data_prep.tasks.base import Task
from data_prep.tasks.cells import as_list, as_name, as_text, is_blank, parsed
from data_prep.tasks.fields import Example, Fields, Values, get
from data_prep.tasks.files import Entry, LeftOut, TaskFile
from data_prep.tasks.head import Head
from data_prep.tasks.labels import Labels, sorted_names
from data_prep.tasks.rows import Encoded, Encoder, Part, row_of, token_at

_WORDS = ("tokens", "words", "token", "word")
_SENTENCES = ("text", "sentence")
_SENTENCE_ID = re.compile(r"(?i)sent(ence)?[ _-]?(id|idx|no|#)?")
_INDEX = re.compile(r"(?i)((word|token)[ _-]?)?(id|idx|index)|")
_SPAN_TAG = re.compile(r"O|[BIESLUM]-.+")


class Tag(Task):
    seq_len = 128
    batch_size = 32
    texts = (*_WORDS, *_SENTENCES)
    labels = ("ner_tags", "tags", "labels", "label", "ner_tag", "tag", "ner")
    has_classes = True
    needs_names = True

    def open(self, url: str) -> TaskFile:
        """CoNLL is read as lines, also under a table's name or with a first word like `Text`."""
        is_tsv = formats.extension(url) in (".tsv", ".tab")
        by_number = self.data.text_field.isdecimal()
        if not by_number or formats.extension(url) == ".csv":
            try:
                file = super().open(url)
            except NoTextError:
                if not is_tsv:
                    raise
            else:
                header = next((record.fields for record in file.records if record.fields), {})
                if file.format != "table" or not any(map(_SPAN_TAG.fullmatch, header)):
                    return file
        return TaskFile.read(url, self.data.model_copy(update={"format": "text"}), self.headers)

    def entries(self, file: TaskFile) -> Iterator[Entry | LeftOut]:
        if all(record.fields is None for record in file.records):
            return self._from_lines(file)
        return self._from_word_rows(file) or super().entries(file)

    def _from_lines(self, file: TaskFile) -> Iterator[Entry | LeftOut]:
        """By default, the word is first or after an index, the tag last."""
        records = file.records
        header = [name.lower() for name in records[0].text.split()] if records else []
        if not (set(header) & set(self.texts) and set(header) & set(self.labels)):
            header = []
        universal = formats.extension(file.url) == ".conllu"
        lines, indexed = conll.lines_of(records[1:] if header else records, universal)
        if not lines:
            return iter(())
        if indexed and not any(line.starts for line in lines[1:]):
            lines = conll.with_starts_from(lines, 0)
        width = max(len(line.cells) for line in lines)
        word = _column(self.given_text, header, self.texts, usual=1 if indexed else 0)
        usual = 3 if universal or (indexed and conll.is_universal(lines)) else -1
        tag = _column(self.data.label_field, header, self.labels, usual)
        columns = {next(iter(self.given_text), "tokens"): word}
        if width > word + 1 or self.data.label_field:
            columns[next(iter(self.data.label_field), "tags")] = tag
            self.notes.append(f"The words are column {word + 1}, the tags {tag + 1 or width}.")
        return conll.sentences(file.url, lines, columns)

    def _from_word_rows(self, file: TaskFile) -> Iterator[Entry | LeftOut] | None:
        """The sentences of a file that has a record for each word, if it is one."""
        rows = [record.fields for record in file.records if record.fields]
        fields = Fields(file.url, rows)
        self.choose_fields(fields)
        [word], names = fields.chosen["text_field"], fields.names
        cells = [get(values, word) for values in rows]
        if not all(isinstance(c, str) and parsed(c) == c and len(c.split()) < 2 for c in cells):
            return None
        ids = [name for name in names if name != word and _SENTENCE_ID.fullmatch(name.strip())]
        if file.format != "table" and not ids:
            return None
        ids = ids or [name for name in names[:1] if _INDEX.fullmatch(name.strip())]
        used = [word, *filter(fields.exists, fields.chosen["label_field"][:1])]
        lines, last = [], 0
        for record in file.records:
            row = [str(get(record.fields or {}, name, "")).strip() for name in (*used, *ids)]
            if row[0] != "-DOCSTART-":
                lines.append(conll.Line(record, row, starts=record.number > last + 1))
                last = record.number
        if ids:
            lines = conll.with_starts_from(lines, len(used))
        self.notes.append("Each record is one word.")
        return conll.sentences(file.url, lines, {name: n for n, name in enumerate(used)})

    def choose_fields(self, fields: Fields) -> None:
        fields.choose("text_field", self.given_text, _WORDS, _SENTENCES)
        fields.choose("label_field", self.data.label_field, self.labels[:4], self.labels[4:])

    def example(self, place: str, values: Values, fields: Fields) -> Example | None:
        [cell] = fields.values(values, "text_field")
        if is_blank(cell):
            return None
        words = [as_text(word, fields.chosen["text_field"][0]) for word in _items(cell)]
        return Example(place, " ".join(words), words=words) if words else None

    def raw_label(self, example: Example, values: Values, fields: Fields) -> list[str]:
        tags = list(map(as_name, _items(super().raw_label(example, values, fields))))
        if len(tags) != len(example.words):
            raise ValueError(f"it has {len(example.words)} words and {len(tags)} tags")
        if not all(tags):
            raise ValueError(f"the word {example.words[tags.index('')][:40]!r} has no tag")
        if tags[0].startswith("[") and tags[-1].endswith("]") and "]" not in tags[0]:
            raise ValueError("its tags are no list that can be read. Put each in quotes.")
        return tags

    def head(self, examples: Sequence[Example], names: Sequence[str]) -> Head:
        return Head(task=str(self.settings.name), labels=tuple(names or sorted_names(examples)))

    def shown(self, example: Example, head: Head) -> dict[str, Any]:
        return {"text": example.words, "label": example.label}

    @staticmethod
    def rows(encoder: Encoder, item: Encoded, labels: Labels | None) -> Iterator[Part]:
        """Each word's first token carries its tag. A long sentence takes several rows."""
        ids = item.text.ids or [encoder.vocabulary.eos]
        room = encoder.room(1)
        starts = np.cumsum([0, *(len(word) + 1 for word in item.example.words[:-1])])
        firsts = np.minimum(token_at(item.text, starts), len(ids) - 1)
        for low in range(0, len(ids), room):
            inside = (firsts >= low) & (firsts < low + room)
            if inside.any():
                joined = encoder.layout.join(ids[low : low + room])
                row = row_of(joined) | {"places": firsts[inside] - low + joined.starts[0]}
                if labels:
                    row["target"] = labels.of(item.example)[inside]
                yield Part(item.number, row)


def _items(cell: Any) -> list[Any]:
    """The words or tags of a list, or of a text that has spaces between them."""
    value = parsed(cell)
    return value.split() if isinstance(value, str) else as_list(value)


def _column(given: Sequence[str], header: list[str], names: Sequence[str], usual: int) -> int:
    """The index of a column of plain lines: by its given number or name, or by a usual name."""
    if given and given[0].isdecimal():
        return int(given[0]) - 1
    wanted = [name.lower() for name in given] or names
    return next((header.index(name) for name in wanted if name in header), usual)
