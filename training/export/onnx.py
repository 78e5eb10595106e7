"""Exports an encoder as an ONNX graph that takes any batch and length."""

import logging
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from data_prep.errors import InputError
from data_prep.extras import from_extra
from data_prep.io import scratch
from training.architecture import Architecture
from training.export import sentences
from training.export.importing import load_quietly, read_embedder, read_model, read_whole
from training.families import FAMILIES
from training.tasks.embed import pooled

FILE = "model.onnx"
_PURPOSE = "--format onnx"
_ONE_FILE_PARAMETERS = 480_000_000
"""A protobuf holds 2 GiB. A larger model's weights lie in `model.onnx.data`."""


def runtime() -> Any:
    return from_extra("onnx", "onnxruntime", _PURPOSE)


def read_encoder(name: str) -> tuple[str, Architecture, bool]:
    """A model's family and architecture, and whether it normalises the vectors that it gives."""
    family, arch = read_model(name)
    if arch.decoder_layers or arch.relative or arch.buckets:
        raise InputError(
            f"{name} is a {family} model, and {_PURPOSE} takes BERT, RoBERTa, ALBERT, DistilBERT "
            "and ModernBERT. Llama and Qwen3 leave with --format gguf."
        )
    if arch.head or not load_quietly(name, sentences.read):
        return family, arch, False
    family, arch, embedder = read_embedder(name)
    return family, arch, embedder.normalizes


def input_names(arch: Architecture) -> list[str]:
    return ["input_ids", "attention_mask", *(["token_type_ids"] if arch.takes_segments else [])]


def _output_names(arch: Architecture) -> list[str]:
    if arch.embeds:
        return ["sentence_embedding", "last_hidden_state"]
    return ["start_logits", "end_logits"] if arch.head and arch.head.task == "qa" else ["logits"]


class _Graph(torch.nn.Module):
    """A `transformers` model with plain tensors for its inputs and outputs."""

    def __init__(self, model: Any, arch: Architecture, normalizes: bool) -> None:
        super().__init__()
        self.model, self._arch, self._normalizes = model, arch, normalizes

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        head = self._arch.head
        if head and head.task == "choice":  # each option is a sequence of its own
            inputs = {name: tensor[:, None] for name, tensor in inputs.items()}
        outputs = self.model(**inputs)
        if not (head and self._arch.embeds):
            return tuple(outputs[name] for name in _output_names(self._arch))
        states = outputs.last_hidden_state
        vectors = pooled(states, inputs["attention_mask"].bool(), head.kind)[:, 0]
        return torch.nn.functional.normalize(vectors) if self._normalizes else vectors, states


def write(name: str, int8: bool, folder: str) -> None:
    """Fill a local folder with the graph, the tokenizer and the config."""
    family, arch, normalizes = read_encoder(name)
    runtime()
    from_extra("onnx", "onnxscript", _PURPOSE)
    read_whole(name, FAMILIES[family], arch)  # it refuses a model that lacks its head
    own = FAMILIES[family].exporter(arch)
    stock = own.class_of(arch) if arch.outputs else "AutoModelForMaskedLM"

    def load(hf: Any, source: str) -> Any:
        tokenizer = hf.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        tokenizer.model_input_names = input_names(arch)
        tokenizer.save_pretrained(folder)
        loader = getattr(hf, own.body_class if arch.embeds else str(stock))
        options = {"dtype": "float32", "use_safetensors": True, "attn_implementation": "eager"}
        return loader.from_pretrained(source, **options)

    model = load_quietly(name, load)
    model.config.save_pretrained(folder)
    program = _traced(_Graph(model, arch, normalizes).eval(), arch)
    is_large = arch.parameters > _ONE_FILE_PARAMETERS
    if not int8:
        program.save(os.path.join(folder, FILE), external_data=is_large)
        return
    with scratch.folder() as work:
        program.save(os.path.join(work, FILE), external_data=is_large)
        _quantize(os.path.join(work, FILE), os.path.join(folder, FILE), is_large)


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
