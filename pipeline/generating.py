"""Trying a model: through `transformers` where that can generate with it."""

from typing import Any

import torch
import transformers

from data_prep.errors import InputError
from pipeline.filling import fill
from pipeline.loading import load
from training.hub.folders import located
from training.hub.importing import read_architecture


def generate(name: str, text: str, max_new_tokens: int, temperature: float, seed: int) -> str:
    family, arch = read_architecture(name)
    torch.manual_seed(seed)
    if family == "mass" or not arch.decoder_layers:

        def pick(logits: torch.Tensor) -> torch.Tensor:
            return (
                (logits / temperature).softmax(0).multinomial(1) if temperature else logits.argmax()
            )

        return fill(load(name), text, max_new_tokens, pick)
    with located(name) as folder:
        tokenizer, model = _load(folder, name)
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


def _load(folder: str, name: str) -> tuple[Any, Any]:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
        return (
            transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
            getattr(transformers, auto).from_pretrained(folder, use_safetensors=True),
        )
    except Exception as error:  # transformers has no one type for a bad folder or name
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"no model loads from {name}: {cause}") from None
