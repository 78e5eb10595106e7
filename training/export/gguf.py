"""Exports a decoder and its tokenizer as one GGUF file, which llama.cpp runs."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from data_prep.errors import InputError, from_extra
from data_prep.readers.conversations import USER
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer import published
from data_prep.tokenizer.chat import Chat
from data_prep.tokenizer.convert import SPACE
from data_prep.tokenizer.train import WORDS_WITH_MARKS
from training.export import usage
from training.export.importing import load_quietly, load_stock, read_model
from training.export.locate import located
from training.families import FAMILIES, family_of
from training.model.architecture import Architecture

FILE = "model.gguf"
_BLOCK = 32
"""So many 8-bit numbers share a scale."""
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 3, 4, 5, 6
_NEVER = -500.0
"""The score of a token that no text should be split into."""
_TIE_BREAK = 1e-3
"""Small enough beside the steps of a unigram vocabulary's scores to decide only ties."""
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}", "ByteLevel"): "qwen2",
    (WORDS_WITH_MARKS, "ByteLevel"): "qwen35",
    (_WORDS % r"\p{N}{1,3}", "ByteLevel"): "llama-bpe",
}
"""llama.cpp's name for each way in which a byte-level tokenizer cuts a text into words."""


def write(name: str, int8: bool, folder: str, note: Callable[[str], None]) -> dict[str, Any]:
    """Write the file into a local folder, and return its size."""
    architecture, arch = _read_decoder(name)
    gguf = from_extra("gguf", "gguf", "--format gguf")
    tokenizer, model = load_quietly(name, published.load), load_stock(name, "AutoModelForCausalLM")
    path = os.path.join(folder, FILE)
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if int8 else gguf.LlamaFileType.ALL_F32)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, arch, note)
    _add_tokenizer(writer, tokenizer, arch.vocab_size, note)
    _add_opening(writer, tokenizer, chat := _read_chat(name, tokenizer))
    if tokenizer.chat_template:
        writer.add_chat_template(usage.listed(tokenizer.chat_template))
        stops = usage.stops_of(load_quietly(name, usage.read_generation))
        _add_stops(writer, tokenizer, [*(chat.stops if chat else ()), *stops], note)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], arch.decoder_layers)
    for theirs, weight in _weights(model):
        own = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
        if architecture == "llama" and re.search(r"\.attn_[qk]\.", own):
            # llama.cpp rotates neighbouring channels of a Llama, and not the two halves of a head.
            halves = weight.reshape(-1, 2, arch.head_width // 2, *weight.shape[1:])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        is_matrix = weight.ndim > 1 and "ffn_gate_inp" not in own  # a router stays exact
        is_quantized = int8 and is_matrix and weight.shape[-1] % _BLOCK == 0
        kind = gguf.GGMLQuantizationType["Q8_0" if is_quantized else "F32"]
        writer.add_tensor(own, gguf.quantize(weight, kind), raw_dtype=kind)
    if arch.rope_factor:
        writer.add_tensor("rope_freqs.weight", _slowing(model, arch))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {"bytes": os.path.getsize(path)}


def _weights(model: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Without a tied output projection. llama.cpp takes each projection of all experts together."""
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if name.endswith(".gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(weight, 2, 1), strict=True):
                yield f"{name.replace('gate_up', part)}.weight", np.ascontiguousarray(half)
        else:
            yield f"{name}.weight" if weight.ndim == 3 else name, weight


def _read_decoder(name: str) -> tuple[str, Architecture]:
    """llama.cpp's name for a model's architecture, and its shape."""
    family, arch = read_model(name)
    architecture = family_of(family).gguf_architecture
    if not architecture:
        classes = (each.model_class for each in FAMILIES.values() if each.gguf_architecture)
        taken = ", ".join(each.removesuffix("ForCausalLM") for each in classes)
        raise InputError(
            f"{name} is a {family} model, and --format gguf takes {taken}. "
            "Encoders leave with --format onnx."
        )
    if arch.head:
        raise InputError(
            f"{name} is fine-tuned for {arch.head.task}, and --format gguf takes language models"
        )
    if arch.rope_factor and architecture != "llama":
        raise InputError(f"{name} has a model.rope_factor, which llama.cpp applies only to Llama")
    if arch.experts and not arch.normalizes_gates:
        raise InputError(
            f"{name} has norm_topk_prob=false, as a new mixture with model.active_experts=1 does, "
            "and llama.cpp always scales the chosen experts' gates to a sum of 1"
        )
    return architecture, arch


def _add_shape(writer: Any, arch: Architecture, note: Callable[[str], None]) -> None:
    length = min(filter(None, [arch.length, *map(arch.reach, range(arch.decoder_layers))]))
    if length < arch.length:
        note(f"llama.cpp has no window for this model, so its context is that of {length} tokens.")
    writer.add_vocab_size(arch.vocab_size)
    writer.add_context_length(length)
    writer.add_block_count(arch.decoder_layers)
    writer.add_embedding_length(arch.hidden)
    writer.add_feed_forward_length(arch.active_ffn)
    if arch.experts:
        writer.add_expert_count(arch.experts)
        writer.add_expert_used_count(arch.active_experts)
        writer.add_expert_feed_forward_length(arch.ffn)
    writer.add_head_count(arch.heads)
    writer.add_head_count_kv(arch.kv_heads)
    writer.add_key_length(arch.head_width)
    writer.add_value_length(arch.head_width)
    writer.add_rope_dimension_count(arch.head_width)
    writer.add_rope_freq_base(arch.rope_base)
    writer.add_layer_norm_rms_eps(arch.eps)


def _slowing(model: Any, arch: Architecture) -> np.ndarray:
    """The factor by which Llama 3's scaling slows each rotary frequency."""
    assert arch.rope_base
    unscaled = arch.rope_base ** -(np.arange(0, arch.head_width, 2) / arch.head_width)
    return (unscaled / model.model.rotary_emb.inv_freq.float().numpy()).astype(np.float32)


def _add_tokenizer(writer: Any, tokenizer: Any, size: int, note: Callable[[str], None]) -> None:
    """Add a `transformers` tokenizer to a GGUF file whose model has `size` embeddings."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    model = described["model"]
    texts, kinds = _tokens(tokenizer, described, size)
    has_prefix = tokenizer.tokenize("a")[0].startswith(SPACE)
    if model["type"] == "BPE" and not model["byte_fallback"]:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_word_split(described["pre_tokenizer"]))
        writer.add_token_list(texts)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    elif model["type"] == "BPE":  # llama.cpp joins the neighbours that make the best-scored piece
        ranked = list(enumerate(model["merges"], 1))
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(ranked)}
        writer.add_tokenizer_model("llama")
        writer.add_token_list(texts)
        writer.add_token_scores([scores.get(text, 0.0) for text in texts])
    elif model["type"] == "Unigram" and model["byte_fallback"] and not has_prefix:
        _add_unigram(writer, dict(model["vocab"]), texts, kinds)
        note(
            "Where two splits of a word have the same unigram score, llama.cpp may take the other "
            "one. A model with tokenizer.algorithm=bpe or byte_bpe has no such ties."
        )
    else:
        raise InputError(
            f"llama.cpp has nothing that splits text as this {model['type']} tokenizer"
        )
    writer.add_token_types(kinds)
    _add_roles(writer, tokenizer)


def _tokens(tokenizer: Any, described: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """The text and the kind of each embedding's token."""
    texts = {index: text for text, index in tokenizer.get_vocab().items()}
    added = {token["id"]: token["special"] for token in described["added_tokens"]}

    def kind(index: int) -> int:
        if index not in texts:
            return _UNUSED
        if index in added:  # llama.cpp always finds a user-defined token in a text
            return _CONTROL if added[index] else _USER_DEFINED
        is_byte = described["model"].get("byte_fallback") and re.fullmatch("<0x..>", texts[index])
        return _BYTE if is_byte else _NORMAL

    return [texts.get(n, f"[unused {n}]") for n in range(size)], list(map(kind, range(size)))


def _word_split(pre_tokenizer: dict[str, Any]) -> str:
    steps = published.without_cuts(pre_tokenizer)
    split = tuple(step.get("pattern", {}).get("Regex") or step["type"] for step in steps)
    if split not in _SPLITS:
        raise InputError(
            "--format gguf knows how the tokenizers of Lacuna, GPT-2, SmolLM, Qwen and Llama 3 "
            f"cut a text into words. This one does it otherwise: {', '.join(split)}"
        )
    return _SPLITS[split]


def _add_unigram(writer: Any, scores: dict[str, float], texts: list[str], kinds: list[int]) -> None:
    """Of llama.cpp's two unigram tokenizers, only PLaMo 2's falls back to bytes.

    Of equal splits it takes the one with the longest first piece, and SentencePiece the one with
    the longest last piece. A slight cost on the length of a word's first piece evens most out.
    """
    writer.add_tokenizer_model("plamo2")
    writer.add_token_list([text.replace(SPACE, " ") for text in texts])
    scores = {t: score - _TIE_BREAK * len(t) * t.startswith(SPACE) for t, score in scores.items()}
    tokens = zip(texts, kinds, strict=True)
    writer.add_token_scores([scores[text] if kind == _NORMAL else _NEVER for text, kind in tokens])


def _add_roles(writer: Any, tokenizer: Any) -> None:
    for role in ("bos", "eos", "unk", "pad"):
        index = getattr(tokenizer, f"{role}_token_id")
        if index is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_eos_token(False)


def _read_chat(name: str, tokenizer: Any) -> Chat | None:
    with suppress(InputError):  # llama.cpp may give a template what it lacks here
        if tokenizer.chat_template and (draft := tokenizers.from_path(located(name))).chat_template:
            return Chat(draft)
    return None


def _add_opening(writer: Any, tokenizer: Any, chat: Chat | None) -> None:
    """Whether llama.cpp puts the start token before a prompt, and a space before its text.

    It puts that space after each special token too, as only some tokenizers do. So a chat model
    gets each of the two only if its template's prompts have it.
    """
    starts, text = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id, tokenizer.tokenize("a")
    if chat:
        first = chat.prompt([{"role": USER, "content": "a"}])[0]
        starts = starts and first == tokenizer.bos_token_id
        if marker := tokenizer.added_tokens_decoder.get(first):
            text = tokenizer.tokenize(f"{marker.content}a")[1:]
    writer.add_add_bos_token(starts)
    writer.add_add_space_prefix(text[0].startswith(SPACE))


def _add_stops(writer: Any, tokenizer: Any, stops: list[int], note: Callable[[str], None]) -> None:
    """Beside the end token, the format has room for the end of a turn and that of a message."""
    others = [index for index in dict.fromkeys(stops) if index != tokenizer.eos_token_id]
    for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(index)
    if left := tokenizer.convert_ids_to_tokens(others[2:]):
        note(f"GGUF has room for three stop tokens, so llama.cpp may go on after {left[0]}.")
