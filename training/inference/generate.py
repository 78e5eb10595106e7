"""`lacuna generate`: tries a model on one text."""

from typing import Any

import torch

from data_prep.errors import InputError
from data_prep.tasks.settings import TaskSettings
from training.export.importing import load_quietly, read_model
from training.families import FAMILIES
from training.inference.fill_mask import fill
from training.inference.load import Pretraining, load_language_model
from training.inference.predict import Predictor
from training.tasks.registry import TASKS

_NEW_TOKENS = 40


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
        return _do_task(name, arch.head.task, text, max_new_tokens, temperature)
    new_tokens = max_new_tokens or _NEW_TOKENS
    if FAMILIES[family].fills_masks:
        return fill(load_language_model(name, pretraining), text, new_tokens, temperature)
    return _write(name, text, new_tokens, temperature)


def _do_task(name: str, task: str, text: str, new_tokens: int | None, temperature: float) -> str:
    example_of = TASKS[task].example_of
    if not example_of:
        raise InputError(f"{name} needs more than a text. Use `lacuna eval {task} --predictions`.")
    if not text.split():
        raise InputError("TEXT is empty")
    predictor = Predictor.load(name, TaskSettings.model_validate({"name": task}), None)
    if predictor.search and new_tokens:
        predictor.search.update(max_new_tokens=new_tokens)
    if predictor.search and temperature:
        predictor.search.update(do_sample=True, temperature=temperature, num_beams=1)
    [found] = predictor.predict([example_of(text)])
    return TASKS[task].show(found)


def _write(name: str, text: str, new_tokens: int, temperature: float) -> str:
    """Continue or rewrite the text with the model's `transformers` class."""
    tokenizer, model = load_quietly(name, _load_in_transformers)
    ids = torch.tensor([tokenizer(text)["input_ids"] or [model.config.bos_token_id]])
    length = ids.shape[1]
    positions = model.config.max_position_embeddings
    if model.config.is_encoder_decoder:  # it writes the whole text anew
        fits = length <= positions
        new_tokens = min(new_tokens + length, positions - 1)
    else:
        fits = length < positions
        new_tokens = min(new_tokens, positions - length)
    if not fits:
        raise InputError(f"the text has {length} tokens, too many for {positions} positions")
    search = (
        {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    )
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **search
    )
    return tokenizer.decode(output[0], skip_special_tokens=True)


def _load_in_transformers(hf: Any, folder: str) -> tuple[Any, Any]:
    config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return tokenizer, auto.from_pretrained(folder, use_safetensors=True)
