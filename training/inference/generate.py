"""`lacuna generate`: tries a model on one text."""

import json
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.errors import InputError
from data_prep.objectives.base import Vocabulary
from data_prep.objectives.spans import SENTINELS
from data_prep.readers.conversations import USER
from data_prep.tasks.base import Example
from data_prep.tasks.settings import TaskSettings
from data_prep.tokenizer import published
from data_prep.tokenizer.folder import fitted
from training.export.importing import load_quietly, load_stock, read_model
from training.families import family_of, foreign
from training.inference.chat import Assistant, is_chat_model
from training.inference.decode import Uncached
from training.inference.load import (
    LanguageModel,
    Pretraining,
    inference,
    load_language_model,
    load_model,
    placed,
    placement,
)
from training.inference.predict import Predictor
from training.model.architecture import Architecture
from training.model.foreign.architecture import ForeignArchitecture
from training.model.foreign.network import wrap_forward
from training.model.stack import Transformer

_NEW_TOKENS = 40
_MASK = re.compile(r"\s*(?:<mask>|\[MASK\])")
_OPEN = -1
"""Stands for a mask among the ids."""
_Search = Callable[[list[int], int], list[int]]


@inference()
def generate(
    name: str,
    text: str,
    max_new_tokens: int | None,
    temperature: float | None,
    seed: int,
    pretraining: Pretraining | None = None,
    is_plain: bool = False,
) -> str:
    """A chat model answers the text, unless that `is_plain`."""
    family, arch = read_model(name)
    torch.manual_seed(seed)
    if not is_plain and is_chat_model(name, arch):
        return _answer(name, arch, text, max_new_tokens, temperature)
    temperature = temperature or 0
    if arch.head:
        return _do_task(name, arch.head.task, text, max_new_tokens, temperature)
    new_tokens = max_new_tokens or _NEW_TOKENS
    if family_of(family).fills_masks or arch.masked_head:
        masks = len(_MASK.findall(text))
        if max_new_tokens and masks > max_new_tokens:
            raise InputError(f"--max-new-tokens is too few: each of {masks} masks takes a token")
        return _fill(load_language_model(name, pretraining), text, new_tokens, temperature)
    tokenizer, model = load_quietly(name, published.load), _writer(name, arch)
    search = partial(_search, model, temperature)
    if arch.buckets:
        ids = _write_spans(tokenizer, search, text, new_tokens)
    elif arch.encoder_layers:  # BART writes the whole text anew
        ids = tokenizer(text)["input_ids"]
        if len(ids) > arch.length:
            raise InputError(
                f"the text has {len(ids)} tokens, too many for {arch.length} positions"
            )
        ids = search(ids, min(new_tokens + len(ids), arch.length - 1))
    else:
        ids = _continue(tokenizer, model, search, arch, text, new_tokens)
    return tokenizer.decode(ids, skip_special_tokens=True)


def _answer(
    name: str, arch: Architecture, text: str, new_tokens: int | None, temperature: float | None
) -> str:
    if not text.strip():
        raise InputError("TEXT is empty")
    assistant = Assistant(name)
    ids = assistant.prompt([{"role": USER, "content": text}], name)
    if len(ids) >= arch.length:
        raise InputError(
            f"with its chat template, the text has {len(ids)} tokens, too many for "
            f"{arch.length} positions"
        )
    room = min(new_tokens or assistant.new_tokens, arch.length - len(ids))
    written = _search(_writer(name, arch), temperature, ids, room, eos_token_id=assistant.stops)
    return assistant.answer(written[len(ids) :])


def _writer(name: str, arch: Architecture) -> Any:
    """The model in a class that `transformers` generates with, placed as one of ours would be."""
    if isinstance(arch, ForeignArchitecture) and arch.code:
        return Uncached(placed(load_model(name, foreign.NAME, arch)))
    class_name = f"AutoModelFor{'Seq2Seq' if arch.encoder_layers else 'Causal'}LM"
    device, dtype = placement()
    if device.type == "cpu" and dtype == torch.float32:
        return load_stock(name, class_name)
    model = load_stock(name, class_name, dtype=dtype).to(device)
    head = model.get_output_embeddings()
    if type(head) is torch.nn.Linear:
        weight, bias = head.weight.float(), None if head.bias is None else head.bias.float()
        wrap_forward(head, lambda _, states: F.linear(states.float(), weight, bias))
    return model


def _do_task(name: str, task: str, text: str, new_tokens: int | None, temperature: float) -> str:
    if task in ("qa", "choice"):
        raise InputError(f"{name} needs more than a text. Use `lacuna eval {task} --predictions`.")
    if not text.split():
        raise InputError("TEXT is empty")
    predictor = Predictor.load(name, TaskSettings.model_validate({"name": task}), None)
    if not predictor.search and (new_tokens or temperature):
        option = "--max-new-tokens" if new_tokens else "--temperature"
        raise InputError(f"{option} has no effect: {name} does {task}, and writes no text")
    if new_tokens:
        predictor.search.update(max_new_tokens=new_tokens)
    if temperature:
        predictor.search.update(do_sample=True, temperature=temperature, num_beams=1)
    words = text.split() if task == "tag" else []
    [found] = predictor.predict([Example("TEXT", " ".join(words) or text, words=words)])
    answer = found["prediction"]
    if words:
        return "\n".join(map("\t".join, zip(words, answer, strict=True)))
    return answer if isinstance(answer, str) else json.dumps(answer)


def _continue(
    tokenizer: Any, model: Any, search: _Search, arch: Architecture, text: str, new_tokens: int
) -> list[int]:
    """Where the text outgrows the rows that the model was trained on, it reads only the ending."""
    start = tokenizer.convert_tokens_to_ids(published.template_of(tokenizer.backend_tokenizer)[0])
    ids = [*start, *tokenizer(text, add_special_tokens=False)["input_ids"]]
    ids = ids or [model.config.bos_token_id]
    if len(ids) >= arch.positions:
        raise InputError(f"the text has {len(ids)} tokens, too many for {arch.positions} positions")
    total = len(ids) + new_tokens
    while len(ids) < total:
        seen = ids if len(ids) < arch.length else [*start, *ids[-(arch.length // 2) :]]
        room = min(arch.length - len(seen), total - len(ids))
        ids = ids + search(seen, room)[len(seen) :]
        if ids[-1] in np.ravel(model.generation_config.eos_token_id):
            break
    return ids


def _write_spans(tokenizer: Any, search: _Search, text: str, new_tokens: int) -> list[int]:
    """T5 writes a span for each mask. It answers a text that has none, as Flan-T5 has learnt to."""
    parts = _MASK.split(text)
    if len(parts) > len(SENTINELS):
        raise InputError(f"the text has {len(parts) - 1} masks, and T5 takes {len(SENTINELS) - 1}")
    prompt = parts[0] + "".join(map(operator.add, SENTINELS, parts[1:]))
    written = search(tokenizer(prompt)["input_ids"], new_tokens)
    if len(parts) == 1:
        return written
    spans: dict[int, list[int]] = {each: [] for each in tokenizer.convert_tokens_to_ids(SENTINELS)}
    span: list[int] = []
    for token in written:
        if token in spans:
            span = [] if spans[token] else spans[token]  # only its first answer counts
        else:
            span.append(token)
    given = (tokenizer(part, add_special_tokens=False)["input_ids"] for part in parts)
    pieces = [piece for pair in zip(given, spans.values(), strict=False) for piece in pair][:-1]
    return [token for piece in pieces for token in piece]


def _search(
    model: Any, temperature: float | None, given: list[int], new_tokens: int, **how: Any
) -> list[int]:
    """Without a temperature, the model's own generation settings say whether it samples."""
    if temperature is not None:
        how["do_sample"] = bool(temperature)
    if temperature:
        how["temperature"] = temperature
    ids = torch.tensor([given], device=model.device)
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **how)[0].tolist()


def _fill(loaded: LanguageModel, text: str, new_tokens: int, temperature: float) -> str:
    """Each mask gets one token, from left to right. XLNet and MASS continue a text without any."""
    model, draft, _, (objective, *_) = loaded
    model = placed(model)
    tokenizer, _, vocabulary = fitted(draft, objective)
    ids = [vocabulary.tags[0] if vocabulary.tags else vocabulary.bos]
    for part in _MASK.split(text):
        ids += [*tokenizer.encode(part, add_special_tokens=False).ids, _OPEN]
    ids.pop()  # no mask follows the last part
    if _OPEN not in ids:
        if model.arch.masked_head:
            raise InputError("this kind of model fills masks: put <mask> in the text")
        if model.arch.decoder_layers:  # MASS has learnt to write about as much as it is shown
            new_tokens = min(new_tokens, len(ids))
        ids += [_OPEN] * new_tokens
    if objective.wraps:
        ids.append(vocabulary.eos)
    if len(ids) > model.arch.positions:
        raise InputError(f"the text has {len(ids)} tokens, too many for {model.arch.positions}")

    filled = torch.tensor([ids], device=model.device)
    masked = filled == _OPEN
    filled[masked] = vocabulary.mask or 0
    is_text = torch.from_numpy(vocabulary.is_plain[: model.arch.vocab_size]).to(filled.device)
    for position in masked[0].nonzero()[:, 0].tolist():
        seen = _around(position, len(ids), model.arch.length)
        state = _state(model, filled[:, seen], masked[:, seen], seen.index(position), vocabulary)
        logits = model.token_logits(state)
        logits = logits[: len(is_text)].masked_fill(~is_text, -torch.inf)
        if temperature:
            filled[0, position] = (logits / temperature).softmax(0).multinomial(1)
        else:
            filled[0, position] = logits.argmax()
    return tokenizer.decode(filled[0].tolist())


def _around(position: int, total: int, length: int) -> list[int]:
    """At most `length` of a text's `total` positions: its first, its last, and those near one."""
    first = max(1, min(position - length // 2 + 1, total - length + 1))
    return [0, *range(first, min(first + length - 2, total - 1)), total - 1]


def _state(
    model: Transformer, filled: Tensor, masked: Tensor, position: int, vocabulary: Vocabulary
) -> Tensor:
    """The state that predicts the token at `position`, once the masks before it are filled."""
    wanted = filled.new_tensor([[position]])
    if model.arch.masked_head:
        return model.encode(filled, None, None, wanted)[0, 0]
    if not model.arch.decoder_layers:  # the masks take their turns after all given tokens
        rank = torch.where(masked, masked.cumsum(1), 0)
        states, _ = model.permute(filled, rank, torch.zeros_like(filled), wanted, None, 1)
        return states[0, 0]
    before = int((~masked[0, :position]).nonzero().max())  # the last given token before this span
    span = filled[:, before:position].clone()
    span[0, 0] = vocabulary.decoder_start
    encoded = model.encode(filled.masked_fill(masked, vocabulary.mask or 0), None)
    positions = torch.arange(before, position, device=span.device)
    return model.decode(span, encoded, None, positions)[0, -1]
