"""Exports an encoder as an ONNX graph that takes any batch and length."""

import logging
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from data_prep.errors import InputError, from_extra
from data_prep.io import scratch, storage
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer import published
from training.export import sentences
from training.export.huggingface import TASK
from training.export.importing import (
    load_quietly,
    load_stock,
    read_config,
    read_embedder,
    read_model,
    read_whole,
)
from training.export.locate import located
from training.export.sentences import Embedder
from training.export.vectors import AfterPooling
from training.families import FAMILIES
from training.model.architecture import Architecture
from training.tasks.labelling import pooled

FILE = "model.onnx"
_PURPOSE = "--format onnx"
_TOKENIZER_KEYS = ("split_special_tokens", "clean_up_tokenization_spaces")
ONE_FILE_PARAMETERS = 480_000_000
"""A protobuf holds 2 GiB. A larger model's weights lie in `model.onnx.data`."""


def runtime() -> Any:
    return from_extra("onnx", "onnxruntime", _PURPOSE)


def read_encoder(name: str) -> tuple[str, Architecture, Embedder | None]:
    """A model's family and architecture, and how it makes its vectors if it gives any."""
    family, arch = read_model(name)
    if family not in FAMILIES or arch.decoder_layers or arch.relative or arch.buckets:
        raise InputError(
            f"{name} is a {family} model, and {_PURPOSE} takes BERT, RoBERTa, ALBERT, DistilBERT "
            "and ModernBERT. Llama and its kin leave with --format gguf."
        )
    if arch.head or not load_quietly(name, sentences.read):
        return family, arch, None
    family, arch, embedder = read_embedder(name)
    if embedder.prompt:
        raise InputError(f"{name} has a default prompt, which an ONNX graph cannot hold")
    return family, arch, embedder


def input_names(arch: Architecture) -> list[str]:
    return ["input_ids", "attention_mask", *(["token_type_ids"] if arch.takes_segments else [])]


def _output_names(arch: Architecture) -> list[str]:
    if arch.embeds:
        return ["sentence_embedding", "last_hidden_state"]
    return ["start_logits", "end_logits"] if arch.head and arch.head.task == "qa" else ["logits"]


class _Graph(torch.nn.Module):
    """A `transformers` model with plain tensors for its inputs and outputs."""

    def __init__(self, model: Any, arch: Architecture, embedder: Embedder | None) -> None:
        super().__init__()
        self.model, self._arch = model, arch
        self.after_pooling = AfterPooling(embedder) if embedder else None

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        head = self._arch.head
        if head and head.task == "choice":  # each option is a sequence of its own
            inputs = {name: tensor[:, None] for name, tensor in inputs.items()}
        outputs = self.model(**inputs)
        if not (head and self.after_pooling):
            return tuple(outputs[name] for name in _output_names(self._arch))
        states = outputs.last_hidden_state
        vectors = pooled(states, inputs["attention_mask"].bool(), head.kind)[:, 0]
        return self.after_pooling(vectors), states


def write(name: str, int8: bool, folder: str) -> None:
    """Fill a local folder with the graph, the tokenizer and the config."""
    family, arch, embedder = read_encoder(name)
    runtime()
    from_extra("onnx", "onnxscript", _PURPOSE)
    read_whole(name, FAMILIES[family], arch)  # it refuses a model that lacks its head
    own = FAMILIES[family].exporter(arch)
    stock = own.class_of(arch) if arch.outputs else "AutoModelForMaskedLM"
    model = load_stock(name, own.body_class if arch.embeds else str(stock), dtype="float32")
    model.config.save_pretrained(folder)
    _write_tokenizer(name, arch, embedder, folder)
    program = _traced(_Graph(model, arch, embedder).eval(), arch)
    is_large = arch.parameters > ONE_FILE_PARAMETERS
    with scratch.folder() as work:
        path = os.path.join(work if int8 else folder, FILE)
        program.save(path, external_data=is_large)
        if int8:
            _quantize(path, os.path.join(folder, FILE), is_large)


def _write_tokenizer(name: str, arch: Architecture, embedder: Embedder | None, folder: str) -> None:
    """It gives exactly the graph's inputs, and cuts a text as the model's own users do."""
    theirs = load_quietly(name, published.load)
    pipeline = tokenizers.from_path(located(name)).plain()
    trained = read_config(name).get(TASK, {}).get("settings", {}).get("seq_len")
    length, side = trained or min(int(theirs.model_max_length), arch.length), theirs.truncation_side
    if embedder:
        length, side = embedder.length or length, embedder.truncation_side
        embedder.set_case(pipeline)
    length = min(length, arch.positions)
    pipeline.enable_truncation(length, direction=side)  # for runtimes that read only this file
    pipeline.save(os.path.join(folder, tokenizers.PIPELINE))
    config = {
        **theirs.special_tokens_map,
        **{key: theirs.init_kwargs[key] for key in _TOKENIZER_KEYS if key in theirs.init_kwargs},
        "model_input_names": input_names(arch),
        "model_max_length": length,
        "truncation_side": side,
        "padding_side": "right",
    }
    portable = published.portable(config, pipeline.to_str())
    storage.write_json(os.path.join(folder, tokenizers.CONFIG), portable)


def _traced(graph: _Graph, arch: Architecture) -> Any:
    names = input_names(arch)
    example = {name: torch.ones(3, 7, dtype=torch.int64) for name in names}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            graph,
            (),
            kwargs={"inputs": example},
            input_names=names,
            output_names=_output_names(arch),
            dynamic_shapes={"inputs": {name: {0: "batch", 1: "length"} for name in names}},
            dynamo=True,
            verbose=False,
        )


def _quantize(source: str, target: str, is_large: bool) -> None:
    """Weights get a scale for each output, and activations one that is found as the model runs."""
    quantization = from_extra("onnx", "onnxruntime.quantization", _PURPOSE)
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_dynamic(
            source,
            target,
            op_types_to_quantize=["MatMul", "Gather"],
            per_channel=True,
            reduce_range=True,  # with all 8 bits, sums overflow on processors without VNNI
            weight_type=quantization.QuantType.QInt8,
            use_external_data_format=is_large,
        )
    finally:
        logging.disable(logging.NOTSET)
