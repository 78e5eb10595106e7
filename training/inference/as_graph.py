"""Makes an ONNX graph of any classifier that `predict` takes, for the rule that cleans a corpus."""

import logging
import os
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_prep.errors import InputError, from_extra
from data_prep.filters import classifier
from data_prep.tasks.base import Example
from data_prep.tasks.settings import TaskSettings
from training.export.importing import load_stock, read_model
from training.export.onnx import ONE_FILE_PARAMETERS
from training.families import FAMILIES
from training.inference.predict import Predictor
from training.model.architecture import Architecture

_PROBES = ("No.", "It is a short text, with a comma.", "This one goes on, and on. " * 400)
_TOLERANCE = 1e-3


class _OneText(torch.nn.Module):
    """Without padding and other rows, nothing in a `transformers` model depends on the ids."""

    def __init__(self, model: Any, arch: Architecture) -> None:
        super().__init__()
        self.model, self._arch = model, arch
        model.config.use_cache = model.config.use_mems_eval = False
        if arch.decoder_layers and not arch.encoder_layers:
            model.config.pad_token_id = None  # so that it reads its last token
        for module in model.modules():
            if hasattr(module, "gate_up_proj") and hasattr(module, "num_experts"):
                module.forward = partial(_all_experts, module)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        model, arch = self.model, self._arch
        if arch.encoder_layers and arch.decoder_layers:  # their classes search for the end token
            start = torch.full_like(input_ids[:, :1], model.config.decoder_start_token_id)
            shifted = torch.cat([start, input_ids], 1)[:, :-1]
            states = model.base_model(input_ids=input_ids, decoder_input_ids=shifted)[0]
            return model.classification_head(states[:, -1])
        segments = {"token_type_ids": token_type_ids} if arch.takes_segments else {}
        return model(input_ids=input_ids, **segments).logits


def _all_experts(experts: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """A graph cannot loop over the chosen experts, so all compute, and the others weigh nothing."""
    gate, up = (states @ experts.gate_up_proj.transpose(1, 2)).chunk(2, -1)
    outputs = (experts.act_fn(gate) * up) @ experts.down_proj.transpose(1, 2)
    is_chosen = chosen == torch.arange(experts.num_experts)[:, None, None]
    return (outputs * (is_chosen * weights).sum(2, keepdim=True)).sum(0)


def write(name: str, folder: str) -> None:
    """Fill a local folder with the graph, the tokenizer and the config, and check them."""
    for library in ("onnxruntime", "onnxscript"):
        from_extra("onnx", library, classifier.PURPOSE)
    predictor = Predictor.load(name, TaskSettings.model_validate({"name": "classify"}), None)
    family, arch = read_model(name)
    model = load_stock(name, str(FAMILIES[family].exporter(arch).class_of(arch)), dtype="float32")
    model.config.save_pretrained(folder)
    pipeline = predictor.encoder.tokenizer.pipeline
    pipeline.enable_truncation(predictor.encoder.seq_len)
    pipeline.save(os.path.join(folder, classifier.TOKENIZER))

    inputs = {key: torch.ones(1, 7, dtype=torch.int64) for key in ("input_ids", "token_type_ids")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            _OneText(model, arch).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            dynamic_shapes={key: {1: "length"} for key in inputs},
            dynamo=True,
            verbose=False,
        )
    for each in (program.model.graph, *program.model.graph.all_nodes()):
        each.metadata_props.clear()  # they name this machine's files, and the graph is a cache key
    is_large = arch.parameters > ONE_FILE_PARAMETERS
    program.save(os.path.join(folder, classifier.GRAPH), external_data=is_large)

    graph = classifier.Graph(folder, name)
    parts = predictor.encoder.parts([Example("", text) for text in _PROBES], None)
    wanted = np.concatenate(predictor.outputs([part.row for part in parts]))
    error = np.abs([graph.logits(text) for text in _PROBES] - wanted).max()
    if not error <= _TOLERANCE * max(1, np.abs(wanted).max()):
        raise InputError(f"{name} cannot be a rule: as an ONNX graph it is off by {error:.2g}")
