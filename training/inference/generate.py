"""Trying a model: through `transformers` where that can generate with it."""

import json
from typing import Any

import torch

from data_prep.errors import InputError
from data_prep.tasks.fields import Example
from data_prep.tasks.settings import TaskSettings
from training.export.importing import load_quietly, read_model
from training.inference.fill_mask import fill
from training.inference.load import Pretraining, load
from training.inference.predict import Predictor


def generate(
    name: str,
    text: str,
    max_new_tokens: int | None,
    temperature: float,
    seed: int,
    pretraining: Pretraining | None = None,
) -> str:
    family, arch = read_model(name)
    torch.manual_seed(seed)
    if arch.head:
        return _predict(name, arch.head.task, text, max_new_tokens, temperature)
    max_new_tokens = max_new_tokens or 40
    if family == "mass" or not arch.decoder_layers:

        def pick(logits: torch.Tensor) -> torch.Tensor:
            return (
                (logits / temperature).softmax(0).multinomial(1) if temperature else logits.argmax()
            )

        return fill(load(name, pretraining), text, max_new_tokens, pick)
    tokenizer, model = load_quietly(name, _load)
    ids = tokenizer(text)["input_ids"] or [model.config.bos_token_id]
    positions = model.config.max_position_embeddings
    rewrites = model.config.is_encoder_decoder
    if len(ids) > positions - (not rewrites):
        raise InputError(f"the text has {len(ids)} tokens, too many for {positions} positions")
    sampling = {"temperature": temperature} if temperature else {}
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        max_new_tokens=min(
            max_new_tokens + len(ids) * rewrites, positions - (1 if rewrites else len(ids))
        ),
        do_sample=bool(temperature),
        **sampling,
    )
    return tokenizer.decode(output[0], skip_special_tokens=True)


def _predict(name: str, task: str, text: str, most: int | None, temperature: float) -> str:
    if task in ("qa", "choice"):
        raise InputError(f"{name} needs more than a text. Use `lacuna eval {task} --predictions`.")
    if not text.split():
        raise InputError("TEXT is empty")
    predictor = Predictor.load(name, TaskSettings.model_validate({"name": task}), None)
    if predictor.search and most:
        predictor.search.update(max_new_tokens=most)
    if predictor.search and temperature:
        predictor.search.update(do_sample=True, temperature=temperature, num_beams=1)
    words = text.split()
    [found] = predictor.predict(
        [Example("TEXT", " ".join(words) if task == "tag" else text, words=words)]
    )
    if task == "tag":
        return "\n".join(map("\t".join, zip(words, found["prediction"], strict=True)))
    return answer if isinstance(answer := found["prediction"], str) else json.dumps(answer)


def _load(hf: Any, folder: str) -> tuple[Any, Any]:
    config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    return (
        hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
        auto.from_pretrained(folder, use_safetensors=True),
    )
