"""Training a lossless tokenizer on a sample of the corpus."""

import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2 as pb
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from data_prep import cleaning
from data_prep.errors import InputError
from data_prep.io.scratch import DiskList
from data_prep.readers.base import Reading
from data_prep.readers.sources import Source, is_document, spread
from data_prep.settings import DataSettings, TokenizerSettings
from data_prep.tokenizer.convert import SCORE_GRID
from data_prep.tokenizer.extend import extended
from data_prep.tokenizer.folder import Draft, from_pieces
from data_prep.tokenizer.published import USUAL

WORDS_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""Qwen 3.5's pattern, which llama.cpp has too. GPT-2's cuts a word at each combining mark."""

# Unigram training gives other ids on another thread count, so the count is fixed.
_THREADS = 16
# A small corpus's sample is spread over up to this many times its size, from each file's start.
_READ_AHEAD = 16
_SMALL_BYTES = 1 << 25
_PLACES = 16
_Lines = Callable[[Source], Iterator[str]]
# SentencePiece drops lines above 4,192 bytes; these pieces stay below that in any script.
_PIECE_OF_LINE = re.compile(r"[^\n]{1,1000}(?=[ \n]|\Z)|[^\n]{1,1000}")


def sample(sources: Sequence[Source], data: DataSettings, chars: int) -> list[str]:
    """About `chars` characters of distinct lines."""
    is_small = len(sources) <= _PLACES and sum(source.size for source in sources) <= _SMALL_BYTES
    clean = cleaning.Cleaning(data.without_models)

    def lines_of(source: Source) -> Iterator[str]:
        for record in filter(is_document, source.records(Reading(source.url, data))):
            text, reason = clean(record.text, record.url, record.language)
            if not reason:
                yield from (match[0] for match in _PIECE_OF_LINE.finditer(text))

    take = _from_every_file if is_small else _from_some_files
    lines = take(sources, data.weights, chars, lines_of)
    if not lines:
        raise InputError("the cleaning options drop every document. Loosen them, or add text.")
    return lines


def _from_some_files(
    sources: Sequence[Source], weights: list[float] | None, chars: int, lines_of: _Lines
) -> list[str]:
    """The starts of files from all over each entry of `data.input`. Nothing more is read."""
    entries = defaultdict[int, DiskList[Source]](DiskList)
    for source in sources:
        entries[source.entry].append(source)
    shares = {
        entry: weights[entry] if weights else sum(source.size or chars for source in own)
        for entry, own in entries.items()
    }
    lines: dict[str, None] = {}
    for entry, own in entries.items():
        left = chars * shares[entry] / sum(shares.values())
        places = min(len(own), math.ceil(_PLACES * left / chars))
        for number, source in enumerate(spread(own)):
            rest = left - left / max(1, places - number)
            for line in lines_of(source):
                left -= 0 if line in lines else len(line)
                lines[line] = None
                if left <= rest:
                    break
            if left <= 0:
                break
    return list(lines)


def _from_every_file(
    sources: Sequence[Source], weights: list[float] | None, chars: int, lines_of: _Lines
) -> list[str]:
    totals = Counter[int]()
    for source in sources:
        totals[source.entry if weights else 0] += source.size

    def head(source: Source) -> list[str]:
        share = source.size / (totals[source.entry if weights else 0] or 1)
        share *= weights[source.entry] / sum(weights) if weights else 1
        quota = _READ_AHEAD * chars * share if source.size else chars
        lines = []
        for line in lines_of(source):
            lines.append(line)
            quota -= len(line)
            if quota <= 0:
                break
        return list(dict.fromkeys(lines))

    with ThreadPoolExecutor(8) as pool:
        heads = list(pool.map(head, sources))
    if not any(heads):
        return []
    share = min(1, chars / sum(len(line) for lines in heads for line in lines))
    chosen = (
        lines[int(i / share)]
        for lines in heads
        for i in range(math.ceil(len(lines) * share))
        if i / share < len(lines)
    )
    return list(dict.fromkeys(chosen))


def _sample_chars(settings: TokenizerSettings) -> int:
    return settings.sample_chars or max(2_000_000, 500 * (settings.extend or settings.vocab_size))


def train_draft(
    sources: Sequence[Source],
    data: DataSettings,
    settings: TokenizerSettings,
    existing: Draft | None = None,
) -> Draft:
    """Train the kind of tokenizer that `tokenizer.algorithm` names, or extend an existing one."""
    lines = sample(sources, data, _sample_chars(settings))
    if existing:
        return extended(existing, lines, settings.extend)
    if settings.algorithm != "byte_bpe":
        return _train_pieces(lines, settings)
    tokenizer = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(WORDS_WITH_MARKS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size,
        special_tokens=list(USUAL.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(lines, trainer)
    if tokenizer.get_vocab_size() < settings.vocab_size and not settings.may_be_smaller:
        raise _too_large(settings.vocab_size, tokenizer.get_vocab_size())
    return Draft(tokenizer, dict(USUAL))


def train_up_to(texts: list[str], vocab_size: int) -> Draft:
    """Train on a few texts in memory, which need not fill the vocabulary."""
    lines = list(dict.fromkeys(line for text in texts for line in _PIECE_OF_LINE.findall(text)))
    keys = {"vocab_size": vocab_size, "algorithm": "bpe", "may_be_smaller": True}
    settings = TokenizerSettings.model_validate(keys)
    step = 1 + sum(map(len, lines)) // _sample_chars(settings)
    return _train_pieces(lines[::step], settings)


def _train_pieces(lines: list[str], settings: TokenizerSettings) -> Draft:
    """A SentencePiece model. Its first ids are <s>, <pad>, </s>, <unk> and <mask>."""
    written = io.BytesIO()
    loose: dict[str, Any] = {"hard_vocab_limit": False} if settings.may_be_smaller else {}
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=written,
            model_type=settings.algorithm,
            vocab_size=settings.vocab_size,
            **loose,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            byte_fallback=True,
            bos_id=0,
            pad_id=1,
            eos_id=2,
            unk_id=3,
            control_symbols=["<mask>"],
            num_threads=_THREADS,
            minloglevel=1,
        )
    except RuntimeError as error:
        if most := re.search(r"too high.*<= (\d+)", str(error)):
            raise _too_large(settings.vocab_size, int(most[1])) from None
        characters = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        if characters and settings.may_be_smaller:  # a large alphabet comes on top of the pieces
            size = settings.vocab_size + int(characters[1])
            return _train_pieces(lines, settings.model_copy(update={"vocab_size": size}))
        raise InputError(
            f"tokenizer.vocab_size={settings.vocab_size} is too small for this corpus's "
            f"characters. Set it above {characters[1]}."
            if characters
            else f"no tokenizer can be trained on this corpus; add more text. ({error})"
        ) from None
    model = pb.ModelProto.FromString(written.getvalue())
    for piece in model.pieces:
        piece.score = round(piece.score * SCORE_GRID) / SCORE_GRID
    return from_pieces(model.SerializeToString())


def _too_large(vocab_size: int, most: int) -> InputError:
    way_out = f"Set it to {most} or less, or add" if most >= 300 else "Add"
    return InputError(
        f"tokenizer.vocab_size={vocab_size} is too large for this corpus. {way_out} more text."
    )
