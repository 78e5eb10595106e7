"""The recipe keys that data preparation reads."""

import codecs
import locale
import re
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator, model_validator

from data_prep.errors import InputError
from data_prep.filters import FILTERS, Rule, rule_of

_ISO_639_1 = """
aa ab ae af ak am an ar as av ay az ba be bg bi bm bn bo br bs ca ce ch co cr cs cu cv cy da de dv
dz ee el en eo es et eu fa ff fi fj fo fr fy ga gd gl gn gu gv ha he hi ho hr ht hu hy hz ia id ie
ig ii ik io is it iu ja jv ka kg ki kj kk kl km kn ko kr ks ku kv kw ky la lb lg li ln lo lt lu lv
mg mh mi mk ml mn mr ms mt my na nb nd ne ng nl nn no nr nv ny oc oj om or os pa pi pl ps pt qu rm
rn ro ru rw sa sc sd se sg si sk sl sm sn so sq sr ss st su sv sw ta te tg th ti tk tl tn to tr ts
tt tw ty ug uk ur uz ve vi vo wa wo xh yi yo za zh zu
"""
_MAX_SAMPLE_CHARS = 10**10


class Settings(BaseModel):
    """A section of a recipe."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def auto_or_bool(value: Any) -> Any:
    """Validate `auto | bool` with one message, where pydantic would give one for each type."""
    if str(value).lower() not in ("auto", "true", "false"):
        raise ValueError("should be auto, true or false")
    return value


def listed(value: Any) -> Any:
    """Lets a list be given as `a,b`, as one item or as null."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [] if value is None else value


_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for kind in FILTERS.values()
    for name, field in kind.model_fields.items()
}
"""The keys that the filters declare."""
READING = ("format", "text_field", "text_unit", "encoding", "separator", "quotes", "on_error")
"""The keys that decide which documents are read."""
CLEANING = (
    *("repair", "languages", "language_threshold", "filters", *_FIELDS),
    *("dedup", "exclude", "like", "like_share"),
)
"""The keys that decide which of them are kept, and in what form."""


class Weighted(Settings):
    """An entry of `data.input` with its share of the training tokens."""

    path: str
    weight: float = Field(1, gt=0)


class _InputSettings(Settings):
    """The keys of `data` that say which files are read, and how."""

    input: str | list[str | Weighted] | None = None
    """The corpus: a file, folder, glob or fsspec URL; or a list of them, or of `{path, weight}`."""
    root: str | None = None
    """Where the paths in a `.paths` list start from; the list's own folder or one above if null."""
    prepared: str | None = None
    """Another run, in place of `input`: its shards if they fit, else its clean tokens."""
    train: str | None = None
    """A task's examples to learn from: a file, folder or glob."""
    valid: str | None = None
    """The held-out text or examples: a file, folder or glob. A `holdout` share when null."""
    benchmarks: list[str] = Field([], exclude=True)  # no key: the files of `train.benchmarks`
    unlabelled: str | None = None
    """More texts for a task's student, which its teacher labels: a file, folder or glob."""
    format: Literal[
        "auto",
        "text",
        "jsonl",
        "json",
        "csv",
        "tsv",
        "parquet",
        "warc",
        "wet",
        "html",
        "tar",
        "tokens",
    ] = "auto"
    """Of the files, or of the members of archives. `tokens` reads ids that are already made."""
    text_field: str = Field("text", min_length=1)
    """The text's field or column: a name, a dotted path, or a number if there is no header.
    When it is unset, a task goes by usual names, and `format=tokens` reads `input_ids`."""
    pair_field: str | None = None
    """A task's second text, or its question; found by its usual names when unset."""
    label_field: list[str] = Field([])
    """A task's label, tags, answer or target; for `classify`, also one column for each label."""
    options_field: list[str] = Field([])
    """For `choice`: the list of options, or one column for each."""
    text_unit: Literal["file", "block", "line"] = "file"
    """One document of a text file: the whole `file`, a `block` between blank lines, or a `line`."""
    encoding: str = "auto"
    """The encoding of files that have no byte-order mark; `auto` is UTF-8, or else a guess."""
    separator: str | None = None
    """A table's separator, or `tab`; found when null."""
    quotes: Literal["auto"] | bool = "auto"
    """Whether a table's fields may stand in quotes; if false, quotes are text."""
    on_error: Literal["stop", "skip"] = "stop"
    """What a bad record does. Skipped ones are counted, and kept in `dropped/`."""
    max_record_chars: int = Field(1 << 26, ge=1000, le=1 << 28)
    """A longer record is a bad one. Plain text has no limit."""
    repair: bool = False
    """Mend garbled Unicode, drop control characters, and compose accents (NFC)."""
    languages: list[str] = Field([])
    """Keep only documents that are identified as one of these languages, such as `en,de`."""
    language_threshold: float = Field(0.65, ge=0, lt=1)
    """The probability above which a document counts as being in a language."""
    filters: list[dict[str, Any]] = Field([])
    """Quality rules, in order: each a name, `{name: NAME, SETTING: VALUE}` or `file.py:name`."""


if TYPE_CHECKING:
    _FilterSettings = _InputSettings
else:
    _FilterSettings = create_model("_FilterSettings", __base__=_InputSettings, **_FIELDS)


class DataSettings(_FilterSettings):
    """The `data` section: the keys above, those of each filter, and these."""

    dedup: Literal["none", "exact", "near"] = "none"
    """Keep only the first of a document's duplicates."""
    exclude: list[str] = Field([])
    """Evaluation files: documents that overlap them are dropped."""
    like: str | None = None
    """Keep the documents that are most like these examples: a file, folder or glob."""
    like_share: float = Field(0.1, gt=0, le=1)
    """The share of the documents that `like` keeps, of those that all other cleaning has left."""
    language: str = "en"
    """The ISO 639-1 code of the language, for the sentence splitter's abbreviations."""
    seq_len: int = Field(128, ge=8, le=1 << 20)
    """Tokens in a training sequence."""
    mask_documents: bool = False
    """Attention stops at the borders of the documents in a row: causal families and ModernBERT."""
    noised_copies: int = Field(4, ge=1, le=10_000)
    """Stored copies of the corpus, each with its own noise and order."""
    max_documents: int | None = Field(None, ge=1)
    """Use only the first so many documents, for a quick trial."""
    holdout: float = Field(0.01, ge=0, lt=1)
    """The share of documents kept for validation, unless `valid` is given."""
    source_share: float | None = Field(None, gt=0, le=1)
    """For the trials of `lacuna mix`: the shards keep the entries of `input` apart, and the batches
    draw by the weights from only this share of each."""
    seed: int | None = None
    """Takes the place of `seed` for the shards and all that is held out, so that runs of several
    seeds can share them."""
    processes: int | None = Field(None, ge=1, le=1024)
    """Processes of the embedded Beam runner; one for each core when null."""

    @property
    def given_seq_len(self) -> int | None:
        """None if the user has left it to the model."""
        return self.seq_len if "seq_len" in self.model_fields_set else None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        if name == "auto":
            return name
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("should be a text encoding that Python knows") from None
        return codecs.lookup(name).name

    @field_validator("input", mode="before")
    @classmethod
    def _entries(cls, value: Any) -> Any:
        value = [value] if isinstance(value, dict) else value
        try:
            for entry in value if isinstance(value, list) else ():
                if not isinstance(entry, str):
                    Weighted.model_validate(entry)
        except ValueError:
            raise ValueError("should list paths, or {path, weight} with weights above 0") from None
        return value

    @field_validator("exclude", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []

    @field_validator("filters", mode="before")
    @classmethod
    def _rule_entries(cls, value: Any) -> Any:
        entries = [value] if isinstance(value, dict) else listed(value)
        if not isinstance(entries, list):
            raise ValueError("should be a list, as in [gopher_quality, c4]")
        return [rule_of(entry).model_dump(exclude_defaults=True) for entry in entries]

    @field_validator("languages")
    @classmethod
    def _language_codes(cls, codes: list[str]) -> list[str]:
        for code in (each.partition("-")[0] for each in codes):
            if not (code in _ISO_639_1.split() or re.fullmatch("[a-z]{3}", code)):
                raise ValueError("should list ISO 639 codes in lower case, such as en,de,zh")
        return codes

    @field_validator("separator")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        value = "\t" if value in ("tab", "\\t") else value
        if value is not None and (len(value) != 1 or value in '"\r\n'):
            raise ValueError("should be one character, or tab")
        return value

    @model_validator(mode="after")
    def _filters_accept(self) -> Self:
        for kind in FILTERS.values():
            kind.model_validate(dict(self))
        return self

    _lists = field_validator("label_field", "options_field", "languages", mode="before")(listed)
    _quotes = field_validator("quotes", mode="before")(auto_or_bool)

    @property
    def rules(self) -> list[Rule]:
        return list(map(rule_of, self.filters))

    @property
    def filter_files(self) -> list[str]:
        """The user's files that the rules need."""
        return [file for rule in self.rules for file in rule.files]

    @property
    def without_models(self) -> Self:
        """The settings without the rules that are too slow for a tokenizer's sample."""
        quick = [rule for rule in self.filters if rule["name"] != "classifier"]
        return self.model_copy(update={"filters": quick})

    @property
    def paths(self) -> list[str]:
        entries = [self.input] if isinstance(self.input, str) else self.input or []
        return [entry if isinstance(entry, str) else entry.path for entry in entries]

    @property
    def weights(self) -> list[float] | None:
        """The weight of each entry of `input`, or None unless some entry has one."""
        if not isinstance(self.input, list) or all(isinstance(e, str) for e in self.input):
            return None
        return [1.0 if isinstance(entry, str) else entry.weight for entry in self.input]


class TokenizerSettings(Settings):
    vocab_size: int = Field(8000, ge=300, le=1 << 21)
    """Pieces in the vocabulary, with 5 special tokens and 256 bytes among them."""
    algorithm: Literal["unigram", "bpe", "byte_bpe"] = "unigram"
    """The kind to train: one of SentencePiece's two, or byte-level BPE."""
    sample_chars: int | None = Field(None, ge=1000)
    """Characters of text to train on; 500 for each piece, and at least 2 million, when null."""
    path: str | None = None
    """Use this SentencePiece model, tokenizer folder or hub name, and train none."""
    extend: int = Field(0, ge=0, le=1 << 18)
    """Add up to so many of the corpus's pieces to the tokenizer of `model.init` or of `path`."""
    may_be_smaller: bool = Field(False, exclude=True)  # no key: the user has left the size open


def check_new_run(data: DataSettings, tokenizer: TokenizerSettings | None = None) -> None:
    """Refuse values that earlier releases ran with, and that stored recipes may therefore hold."""
    regional = {name.partition("_")[0] for name in locale.locale_alias if name[3:4] == "_"}
    if data.language.partition("-")[0] not in {*_ISO_639_1.split(), *regional}:
        raise InputError(
            f"data.language cannot be {data.language!r}: it should be an ISO 639-1 code in lower "
            "case, such as en, pt or zh. For a language that has none, name a related one."
        )
    if tokenizer and (tokenizer.sample_chars or 0) > _MAX_SAMPLE_CHARS:
        raise InputError(
            f"tokenizer.sample_chars cannot be {tokenizer.sample_chars}: the sample is held in "
            f"memory, and the limit is {_MAX_SAMPLE_CHARS:,}."
        )
