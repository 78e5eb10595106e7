"""A SentencePiece model as the `tokenizers` pipeline that `transformers` loads."""

import re
from typing import Any

from sentencepiece import sentencepiece_model_pb2 as pb
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from data_prep.errors import InputError

SCORE_GRID = 16
"""SentencePiece adds scores in 32 bits and `tokenizers` in 64. On multiples of 1/16 both sums
are exact, so both choose the same pieces."""

SPACE = "▁"
Piece = pb.ModelProto.SentencePiece
# `tokenizers` would take a typed `</s>` or `<0x41>` for that piece. A cut before its first
# letter prevents this, and changes nothing else as long as no ordinary piece spans such a position.
_INSIDE_MARKUP = r"(?<=<)[a-z]|(?<=</)[a-z]|(?<=<0)x"


def _ordinary(model: Any) -> list[str]:
    return [piece.piece for piece in model.pieces if piece.type == Piece.NORMAL]


def _spans_markup(model: Any) -> bool:
    return any(re.search(r"[</][a-z]|0x", piece) for piece in _ordinary(model))


def converts_exactly(model: Any) -> bool:
    """Whether SentencePiece and `to_tokenizers` agree on every text, as on the models we train."""
    normalizer = model.normalizer_spec
    return (
        model.trainer_spec.byte_fallback
        and not normalizer.precompiled_charsmap
        and not normalizer.add_dummy_prefix
        and not normalizer.remove_extra_whitespaces
        and all((piece.score * SCORE_GRID).is_integer() for piece in model.pieces)
        and all(piece.type != Piece.USER_DEFINED for piece in model.pieces)
        and not any(SPACE in piece.lstrip(SPACE) or "\n" in piece for piece in _ordinary(model))
        and not _spans_markup(model)
    )


def to_tokenizers(model: Any) -> Tokenizer:
    spec = model.normalizer_spec
    tokenizer = Tokenizer(_model(model))
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    if not _spans_markup(model):
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_INSIDE_MARKUP), "merged_with_next")
    back = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", left=1)] if spec.add_dummy_prefix else []
    tokenizer.decoder = decoders.Sequence(back + strip)
    special = [p.piece for p in model.pieces if p.type in (Piece.CONTROL, Piece.UNKNOWN)]
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in special])
    return tokenizer


def _model(model: Any) -> Any:
    spec = model.trainer_spec
    if spec.model_type == pb.TrainerSpec.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in model.pieces]
        return models.Unigram(scored, unk_id=spec.unk_id, byte_fallback=spec.byte_fallback)
    if spec.model_type != pb.TrainerSpec.BPE:
        raise InputError("tokenizer.path: only unigram and BPE SentencePiece models can be used")
    # SentencePiece joins whichever two neighbours make the best-scored piece.
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == Piece.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return models.BPE(
        {piece.piece: index for index, piece in enumerate(model.pieces)},
        merges,
        unk_token=model.pieces[spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
    )
