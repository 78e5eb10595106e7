"""Filling masks from left to right, for the families that `transformers` cannot generate with."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from data_prep.errors import InputError
from data_prep.objectives.base import Vocabulary
from data_prep.tokenizer.folder import fitted
from training.inference.load import Loaded
from training.models.transformer import Transformer

_MASK = re.compile(r"\s*(?:<mask>|\[MASK\])")
_OPEN = -1


@torch.no_grad()
def fill(loaded: Loaded, text: str, new_tokens: int, pick: Callable[[Tensor], Tensor]) -> str:
    """Each mask stands for one token. XLNet and MASS continue a text that has none."""
    model, objective = loaded.model, loaded.objective
    tokenizer, _, vocabulary = fitted(loaded.draft, objective)
    ids = [vocabulary.bos if not vocabulary.tags else vocabulary.tags[0]]
    for number, part in enumerate(_MASK.split(text)):
        ids += [_OPEN] * (number > 0) + tokenizer.encode(part, add_special_tokens=False).ids
    if _OPEN not in ids:
        if model.arch.masked_head:
            raise InputError("this kind of model fills masks: put <mask> in the text")
        # MASS has learnt to write about as much as it is shown.
        ids += [_OPEN] * (new_tokens if model.arch.relative else min(new_tokens, len(ids)))
    ids += [vocabulary.eos] * objective.wraps
    if len(ids) > model.arch.positions:
        raise InputError(f"the text has {len(ids)} tokens, too many for {model.arch.positions}")

    given = torch.tensor([ids], device=model.weights["tokens"].device)
    filled = given.masked_fill(given == _OPEN, vocabulary.mask or 0)
    text_only = torch.from_numpy(vocabulary.is_plain[: model.arch.vocab_size]).to(given.device)
    for place in (index for index, token in enumerate(ids) if token == _OPEN):
        logits = model.token_logits(_state(model, given, filled, place, vocabulary))
        filled[0, place] = pick(logits[: len(text_only)].masked_fill(~text_only, -torch.inf))
    return tokenizer.decode(filled[0].tolist())


def _state(
    model: Transformer, given: Tensor, filled: Tensor, place: int, vocabulary: Vocabulary
) -> Tensor:
    """The state that predicts `place`, with the masks before it filled."""
    masked, here = given == _OPEN, given.new_tensor([[place]])
    if model.arch.masked_head:
        return model.encode(filled, None, None, here)[0, 0]
    if model.arch.relative:
        return model.permute(filled, masked.cumsum(1) * masked, 0 * filled, here, None, 1)[0][0, 0]
    before = int((~masked[0, :place]).nonzero().max())  # the last given token before this run
    run = filled[:, before:place].clone()
    run[0, 0] = vocabulary.decoder_start
    encoded = model.encode(filled.masked_fill(masked, vocabulary.mask or 0), None)
    return model.decode(run, encoded, None, torch.arange(before, place, device=run.device))[0, -1]
