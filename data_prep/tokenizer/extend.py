"""Adding a corpus's pieces to an existing tokenizer, whose ids all keep their meaning.

The pieces are those that byte-pair encoding finds if it starts from the tokenizer's own tokens.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from data_prep.errors import InputError
from data_prep.tokenizer.convert import SCORE_GRID, SPACE
from data_prep.tokenizer.folder import Draft

_FEWEST_USES = 4
"""A piece that is rarer in the sample could not be learnt."""
_LETTERS = rf"{SPACE}?[\p{{L}}\p{{M}}]+"
"""SentencePiece joins letters neither with digits nor with punctuation."""
_FIRST_SYMBOL = 0x10000
"""The trainer joins characters, so each old token is given to it as one, from this code on."""


def check(draft: Draft, name: str) -> None:
    """Refuse a tokenizer that is neither byte-level BPE nor SentencePiece."""
    pipeline = draft.pipeline
    is_marked = any(
        getattr(pipeline.model, mark, None)
        for mark in ("continuing_subword_prefix", "end_of_word_suffix")
    )
    is_known = isinstance(pipeline.model, models.BPE | models.Unigram) and not is_marked
    if not (is_known and (_is_byte_level(pipeline) or pipeline.token_to_id(SPACE) is not None)):
        raise InputError(
            "tokenizer.extend takes a byte-level BPE or a SentencePiece tokenizer, and that of "
            f"{name} is another kind of {type(pipeline.model).__name__}"
        )


def extended(draft: Draft, lines: list[str], most: int) -> Draft:
    """The tokenizer with up to `most` pieces of these lines, under ids that follow its own."""
    old, words = draft.plain(), _words(draft.plain(), lines)
    described = json.loads(old.to_str())
    letters = _unknown_letters(old, words)[: (most + 1) // 2]
    _add(described, old, [(letter,) for letter in letters], words)
    spelling = Tokenizer.from_str(json.dumps(described))
    _add(described, spelling, list(_joins(spelling, words, most - len(letters))), words)
    return replace(draft, pipeline=Tokenizer.from_str(json.dumps(described)), pieces=None)


def is_extension(new: Draft, old: Draft) -> bool:
    """Whether every id of `old` means the same in `new`."""
    return old.pipeline.get_vocab().items() <= new.pipeline.get_vocab().items()


def replaced(new: Tokenizer, old: Tokenizer) -> dict[int, list[int]]:
    """For the id of each added piece, the ids that stood for its text."""
    special = new.get_added_tokens_decoder()
    ids = range(max(old.get_vocab().values()) + 1, max(new.get_vocab().values()) + 1)
    pieces = {index: new.id_to_token(index) for index in ids if index not in special}
    return {n: [token.id for token in old.model.tokenize(piece)] for n, piece in pieces.items()}


def _is_byte_level(pipeline: Tokenizer) -> bool:
    return isinstance(pipeline.decoder, decoders.ByteLevel)


def _words(pipeline: Tokenizer, lines: list[str]) -> Counter[str]:
    """The stretches of text within which the tokenizer may join, as its model sees them."""
    steps = [pipeline.pre_tokenizer] if pipeline.pre_tokenizer else []
    if not _is_byte_level(pipeline):
        steps.append(pre_tokenizers.Split(Regex(_LETTERS), "removed", invert=True))
    cut = pre_tokenizers.Sequence(steps).pre_tokenize_str
    normal = map(pipeline.normalizer.normalize_str, lines) if pipeline.normalizer else lines
    return Counter(word for line in normal for word, _ in cut(line))


def _unknown_letters(pipeline: Tokenizer, words: Counter[str]) -> list[str]:
    """Those that SentencePiece spells as bytes or loses, with the most frequent first."""
    counts = Counter[str]()
    for word, count in () if _is_byte_level(pipeline) else words.items():
        for letter in word:
            counts[letter] += count
    frequent = (letter for letter, count in counts.most_common() if count >= _FEWEST_USES)
    return [letter for letter in frequent if pipeline.token_to_id(letter) is None]


def _joins(pipeline: Tokenizer, words: Counter[str], most: int) -> Iterator[tuple[str, ...]]:
    """The pairs of pieces to join, in order, as far as they make `most` new pieces."""

    def symbols(word: str) -> str:
        tokens = pipeline.model.tokenize(word)
        # A byte or an unknown token does not spell its text, so nothing is joined with it.
        spelt = (t.value in word and pipeline.token_to_id(t.value) == t.id for t in tokens)
        pairs = zip(tokens, spelt, strict=True)
        return "".join(chr(_FIRST_SYMBOL + t.id) if is_spelt else " " for t, is_spelt in pairs)

    texts = [f"{symbols(word)} " * count for word, count in words.items()]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    size = len(set(chain(*texts))) + 2 * most  # some joins give a piece that exists
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=_FEWEST_USES, show_progress=False)
    learner.train_from_iterator(texts, trainer)

    added = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    pieces = {_FIRST_SYMBOL + index: piece for piece, index in pipeline.get_vocab().items()}
    new: set[str] = set()
    for pair in json.loads(learner.to_str())["model"]["merges"]:
        if len(new) == most:
            return
        left, right = (side.translate(pieces) for side in pair)
        if left + right not in added:
            new |= {left + right} if pipeline.token_to_id(left + right) is None else set()
            yield left, right


def _add(
    described: dict[str, Any], old: Tokenizer, joins: list[tuple[str, ...]], words: Counter[str]
) -> None:
    """Append the pieces that these parts make to the JSON of the tokenizer `old`."""
    model, known = described["model"], old.get_vocab()
    pieces = [piece for piece in dict.fromkeys(map("".join, joins)) if piece not in known]
    first = max(known.values()) + 1
    known |= {piece: index for index, piece in enumerate(pieces, first)}
    # The model takes in the added tokens too. They would else get new ids, after its last.
    if model["type"] == "Unigram":
        lowest = min(score for _, score in model["vocab"])
        outside = (t for t in described["added_tokens"] if t["id"] >= len(model["vocab"]))
        model["vocab"] += [[token["content"], lowest] for token in outside]
        model["vocab"] += _scored(pieces, old, [score for _, score in model["vocab"]], words)
        return
    model["vocab"] = known
    merges = dict.fromkeys([*map(tuple, model["merges"]), *(j for j in joins if len(j) > 1)])
    model["merges"] = list(merges) if _is_byte_level(old) else _with_all_cuts(merges, known)


def _scored(
    pieces: list[str], old: Tokenizer, scores: list[float], words: Counter[str]
) -> list[list[Any]]:
    """Each piece with the log of its frequency, but so that it beats what it replaces."""
    counts, wanted, longest = Counter[str](), set(pieces), max(map(len, pieces), default=0)
    for word, count in words.items():
        parts = (word[at : at + n + 1] for at in range(len(word)) for n in range(longest))
        counts.update(dict.fromkeys(wanted.intersection(parts), count))
    total = sum(count * len(old.model.tokenize(word)) for word, count in words.items())

    def score(piece: str) -> float:
        parts = [scores[token.id] for token in old.model.tokenize(piece)]
        least = sum(parts) + 1 if len(piece) > 1 else -math.inf
        return round(max(math.log(counts[piece] / total), least) * SCORE_GRID) / SCORE_GRID

    return [[piece, score(piece)] for piece in pieces]


def _with_all_cuts(
    merges: dict[tuple[str, ...], None], known: dict[str, int]
) -> list[tuple[str, ...]]:
    """SentencePiece and llama.cpp join any two neighbours that make a piece, at its rank."""
    pieces = dict.fromkeys(map("".join, merges))
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = merges | dict.fromkeys(cut for cut in cuts if cut[0] in known and cut[1] in known)
    return sorted(merges, key=lambda pair: ranks["".join(pair)])
