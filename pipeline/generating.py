"""Trying a model: through `transformers` where that can generate with it."""

from typing import Any

import torch

from data_prep.errors import InputError
from pipeline.filling import fill
from pipeline.loading import load
from training.hub.importing import load_quietly, read_architecture


def generate(name: str, text: str, max_new_tokens: int, temperature: float, seed: int) -> str:
    family, arch = read_architecture(name)
    torch.manual_seed(seed)
    if family == "mass" or not arch.decoder_layers:

        def pick(logits: torch.Tensor) -> torch.Tensor:
            return (
                (logits / temperature).softmax(0).multinomial(1) if temperature else logits.argmax()
            )

        return fill(load(name), text, max_new_tokens, pick)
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


def _load(hf: Any, folder: str) -> tuple[Any, Any]:
    config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    return (
        hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
        auto.from_pretrained(folder, use_safetensors=True),
    )
