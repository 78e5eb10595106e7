"""The recipe keys that data preparation reads."""

import codecs
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator


class Settings(BaseModel):
    """A section of a recipe."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def listed(value: Any) -> Any:
    """Lets a list be given as `a,b`, as one item or as null."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [] if value is None else value


class DataSettings(Settings):
    input: str | list[str] | None = None
    """The corpus: a file, folder, glob or fsspec URL, or a list of them."""
    text_field: str = "text"
    """The field of a JSON line that holds the text."""
    text_unit: Literal["file", "block", "line"] = "file"
    """One document of a text file: the whole `file`, a `block` between blank lines, or a `line`."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark."""
    language: str = "en"
    """The language code for the sentence splitter's abbreviations."""
    seq_len: int = Field(128, ge=8)
    """Tokens in a training sequence."""
    noised_copies: int = Field(4, ge=1)
    """Stored copies of the corpus, each with its own noise and order."""
    max_documents: int | None = Field(None, ge=1)
    """Use only the first so many documents, for a quick trial."""
    holdout: float = Field(0.01, ge=0, lt=1)
    """The share of documents kept for validation."""
    processes: int | None = Field(None, ge=1)
    """Processes of the embedded Beam runner; one for each core when null."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("should be a text encoding that Python knows") from None
        return codecs.lookup(name).name


class TokenizerSettings(Settings):
    vocab_size: int = Field(8000, ge=300)
    """Pieces in the vocabulary, with 5 special tokens and 256 bytes among them."""
    algorithm: Literal["unigram", "bpe", "byte_bpe"] = "unigram"
    """The kind to train: one of SentencePiece's two, or byte-level BPE."""
    sample_chars: int | None = Field(None, ge=1000)
    """Characters of text to train on; 500 for each piece, and at least 2 million, when null."""
    path: str | None = None
    """Use this SentencePiece model, tokenizer folder or hub name, and train none."""
