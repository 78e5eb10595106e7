"""The keys under which the first releases stored their work, from the inputs of `cache_keys`.

They hashed the `repr` of their classes, which this module spells out. Never change what it gives.
A setting that they did not know lengthens the text unless it is at its default, so no key fits.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from data_prep import seeds
from data_prep.readers.sources import Source
from data_prep.streams import joined

_Fields = dict[str, Any]

_SOURCE = ("url", "size", "stamp", "limit", "entry", "span")
_TOKENIZER = {"vocab_size": 8000, "algorithm": "unigram", "sample_chars": None, "path": None}
_VOCABULARY = dict.fromkeys(("size", "special", "eos", "bos", "pad", "unk", "mask")) | {"tags": ()}
_READING: _Fields = {"format": "auto", "text_field": "text", "text_unit": "file"}
_READING |= {"encoding": "auto", "separator": None, "quotes": "auto", "on_error": "stop"}
_READING |= {"repair": False, "min_chars": 0, "max_chars": None, "max_repetition": None}
_MASKING = {"noiser": None, "mask": 0.15, "unit": "token", "ngram": 1}
_DENOISING = {"noiser": None, "permute": 1.0, "rotate": 0.0, "infill": 0.3, "span_mean": 3.0}
_OBJECTIVES: dict[str, tuple[str, _Fields]] = {
    "denoising": ("Denoising", _DENOISING | {"mask": 0.0, "delete": 0.0}),
    "next_token": ("NextToken", {}),
    "masked": ("FullSentences", {"online": True, **_MASKING}),
    "masked_span": ("MaskedSpan", {"span": 0.5, "k": None, "languages": []}),
    "next_sentence": ("NextSentence", _MASKING | {"short": 0.1}),
    "sentence_order": ("SentenceOrder", _MASKING | {"unit": "word", "ngram": 3, "short": 0.1}),
    "permutation": (
        "Permutation",
        {"predict": 1 / 6, "max_span": 5, "segments": 2, "memory": None},
    ),
}


def tokenizer_key(inputs: _Fields) -> str:
    return _key(
        _call("TokenizerSettings", _TOKENIZER | inputs["tokenizer"]),
        repr(inputs["objective"]),
        repr(inputs["tags"]),
        repr((_READING | inputs["data"], inputs["weights"])),
        _sources(inputs["sources"]),
    )


def tokens_key(inputs: _Fields) -> str:
    data = _READING | {"dedup": "none", "exclude": []} | inputs["data"]
    return _key(
        _sources(inputs["sources"]),
        _sources(inputs["excluded"]),
        repr((data, inputs["weights"])),
        *(repr(inputs[name]) for name in ("languages", "seed", "tokenizer")),
    )


def shards_key(inputs: _Fields) -> str:
    kind, defaults = _OBJECTIVES.get(inputs["objective"]["name"], ("", {}))
    data = tuple(inputs[name] for name in ("seq_len", "holdout", "language", "copies", "weights"))
    return _key(
        repr(inputs["tokens"]),
        repr(data),
        _call(kind, {"name": None, "online": False} | defaults | inputs["objective"]),
        repr(inputs["seed"]),
        _call("Vocabulary", _VOCABULARY | inputs["vocabulary"]),
    )


def _sources(files: Iterable[Source]) -> Iterator[str]:
    calls = (_call("Source", {name: getattr(file, name) for name in _SOURCE}) for file in files)
    return joined("[", calls, "]")


def _call(kind: str, fields: _Fields) -> str:
    return f"{kind}({', '.join(f'{name}={value!r}' for name, value in fields.items())})"


def _key(*items: str | Iterator[str]) -> str:
    """That of a tuple's text. A long item comes in chunks."""
    return f"{seeds.derive_from_stream(joined('(', items, ')')):016x}"
