"""Reads a `transformers` folder or a hub model as an architecture and its weights."""

import copy
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.tasks.base import EMBED, Head
from training.export import sentences
from training.export.huggingface import (
    INDEX,
    PROBLEMS,
    ROWS,
    SINGLE,
    TASK,
    TASK_VERSION,
    their_shape,
)
from training.export.locate import located
from training.export.model import ROWS_VERSION, TrainedRows
from training.families import FAMILIES, family_of, foreign
from training.families.base import WITH_SOURCE, Family
from training.families.weight_mapping import to_ours
from training.model.architecture import Architecture
from training.model.feedforward import ACTIVATIONS
from training.model.foreign import code
from training.model.foreign.architecture import ForeignArchitecture

_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
_SAME_ACTIVATION = dict.fromkeys(_TANH_GELUS, "gelu_new") | {"gelu_python": "gelu", "swish": "silu"}
_SAME_MODEL = {"xlm-roberta": "roberta"}
"""Architectures that compute what another does, from weights of the same names."""
SAFE_LOADING = {"use_safetensors": True, "attn_implementation": "eager"}
"""For `from_pretrained`: it reads no pickle, and fetches no kernel that a config names."""


def load_quietly(name: str, load: Callable[[Any, str], Any]) -> Any:
    """Call `load(transformers, folder)` for a MODEL, and turn its failure into a message."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = located(name)
    try:
        return load(transformers, folder)
    except Exception as error:  # transformers has no one type for a bad folder or name
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"no model loads from {name}: {cause}") from None


def load_stock(name: str, class_name: str, **options: Any) -> Any:
    """A MODEL in this class of `transformers`. None of the model's own code runs."""
    options |= SAFE_LOADING | {"trust_remote_code": False}
    return load_quietly(name, lambda hf, at: getattr(hf, class_name).from_pretrained(at, **options))


def read_config(name: str) -> dict[str, Any]:
    return load_quietly(name, lambda hf, folder: hf.PreTrainedConfig.get_config_dict(folder)[0])


def read_rows(name: str) -> TrainedRows | None:
    """What an export has recorded of its training. A published model has no such record."""
    stored = read_config(name).get(ROWS)
    if stored is None:
        return None
    if isinstance(stored, dict):
        storage.check_version(name, stored, ROWS_VERSION)
    try:
        return TrainedRows.model_validate(stored)
    except ValidationError:
        raise InputError(f"the key {ROWS} in the config of {name} is damaged") from None


def read_file(name: str, file: str) -> str:
    """The local path of one of a model's files."""
    return load_quietly(name, lambda hf, folder: hf.utils.cached_file(folder, file))


def read_model(name: str) -> tuple[str, Architecture]:
    """A model's family and architecture, with the head of any task that it was fine-tuned for."""
    raw = read_config(name)
    family, arch = _architecture(name, raw, has_task=_names_a_task(raw))
    exporter = family_of(family).exporter(arch)
    ours = raw.get(TASK, {})
    storage.check_version(name, {"version": TASK_VERSION} | ours, TASK_VERSION)
    classes = [name.replace("XLMRoberta", "Roberta") for name in raw.get("architectures") or ()]
    stock = (task for task, names in exporter.task_classes.items() if names.name in classes)
    task = ours.get("name") or next(stock, None)
    if not task:
        return family, arch
    head = Head(task=task, unanswerable=ours.get("unanswerable", False))
    if task in ("classify", "tag"):
        names = raw.get("id2label") or {n: f"LABEL_{n}" for n in range(raw.get("num_labels", 2))}
        labels = tuple(str(names[index]) for index in sorted(names, key=int))
        usual = "regression" if len(labels) == 1 and task == "classify" else "single"
        kinds = {problem: each for each, problem in PROBLEMS.items()}
        head = replace(head, labels=labels, kind=kinds.get(raw.get("problem_type", ""), usual))
        if "logistic" in ours:
            kind, labels = ours["logistic"]["kind"], tuple(ours["logistic"]["labels"])
            head = replace(head, labels=labels, kind=kind, logistic=True)
        elif usual == "regression" and not raw.get("problem_type"):
            head = replace(head, logistic=None)
    return family, replace(exporter.with_head(arch, head), **ours.get("source_encoder", {}))


def read_architecture(name: str) -> tuple[str, Architecture]:
    """The model's family and its shape in pretraining, from its config alone."""
    raw = read_config(name)
    if str(raw.get("model_type")).endswith(WITH_SOURCE):
        raise InputError(f"{name} has a source encoder of its own, so it can only translate")
    return _architecture(name, raw)


def read_own(name: str) -> tuple[str, Architecture]:
    """As `read_model`, for what only our own families do."""
    _architecture(name, read_config(name), has_task=True)
    return read_model(name)


def read_foreign(
    name: str,
    own: code.Code | None = None,
    keys: Mapping[str, Any] = {},
    is_masked: bool | None = None,
) -> ForeignArchitecture:
    """A model as `transformers` computes it, or as the user's `own` class does."""
    from training.model.foreign import configs  # it loads torch

    raw = read_config(name)
    if not own and isinstance(brought := raw.get(foreign.OWN_CLASS), dict):
        storage.check_version(name, brought, foreign.OWN_CLASS_VERSION)
        if not re.fullmatch(r"\w+\.py:\w+", str(brought.get("name"))):
            raise InputError(f"the key {foreign.OWN_CLASS} in the config of {name} is damaged")
        file, class_name = brought["name"].split(":")
        own = code.read(read_file(name, file), class_name)
        own.check_trusted(name)
    if is_masked is None and foreign.OWN_CLASS in raw:
        is_masked = "AutoModelForMaskedLM" in raw.get("auto_map", ())
    arch = configs.described(name, raw, own, keys, is_masked)
    rows = read_rows(name)
    return replace(arch, trained_len=min(rows.trained_len, arch.positions)) if rows else arch


def read_embedder(name: str) -> tuple[str, Architecture, sentences.Embedder]:
    """A model's family, its body with the head that pools it, and how its vectors are made."""
    family, arch = read_own(name)
    if arch.source_layers:
        raise InputError(f"{name} has a source encoder of its own, so it can only translate")
    own = load_quietly(name, sentences.read) or sentences.Embedder(["mean"], False, None)
    own.check(name)
    head = Head(task=EMBED, kind=own.pooling[0])
    return family, FAMILIES[family].with_head(arch, head), own


def _names_a_task(raw: dict[str, Any]) -> bool:
    classes = " ".join(map(str, raw.get("architectures") or ()))
    return TASK in raw or bool(re.search("Classification|QuestionAnswering|Choice", classes))


def _architecture(
    name: str, raw: dict[str, Any], has_task: bool = False
) -> tuple[str, Architecture]:
    """One of our families takes it if that computes the same, and else `transformers` does."""
    try:
        return _in_our_family(name, raw)
    except _NotOurs as error:
        if has_task or raw.get("is_encoder_decoder"):
            raise InputError(str(error)) from None
    return foreign.NAME, read_foreign(name)


class _NotOurs(Exception):
    pass


def _in_our_family(name: str, raw: dict[str, Any]) -> tuple[str, Architecture]:
    kind = str(raw.get("model_type")).removesuffix(WITH_SOURCE)
    kind = _SAME_MODEL.get(kind, kind)
    raw = copy.deepcopy(raw) | {"model_type": kind}  # a config changes the values that it is given
    fitting = [key for key, family in FAMILIES.items() if family.model_type == kind]
    if not fitting:
        types = [*(family.model_type for family in FAMILIES.values()), *_SAME_MODEL]
        known = ", ".join(dict.fromkeys(types))
        raise _NotOurs(
            f"{name} has the architecture {kind!r}. A task, a text's vector and a model with an "
            f"encoder and a decoder need one of these: {known}."
        )
    family = raw["lacuna_family"] if raw.get("lacuna_family") in fitting else fitting[0]
    config = load_quietly(name, lambda hf, _: hf.AutoConfig.for_model(**raw).to_dict())
    config = {k: _SAME_ACTIVATION.get(v, v) if isinstance(v, str) else v for k, v in config.items()}
    config = FAMILIES[family].as_written(config)
    arch = FAMILIES[family].from_config(config)
    if arch.activation not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise _NotOurs(f"{name} has the activation {arch.activation}. These can be read: {known}.")
    without_effect = FAMILIES[family].keys_without_effect(config)
    for key, ours in (FAMILIES[family].config(arch) | _implemented(arch)).items():
        if config.get(key) not in (ours, None) and key not in without_effect:
            raise _NotOurs(f"{name} has {key}={config[key]!r}; only {ours!r} can be read")
    if rows := read_rows(name):
        positions = arch.positions if arch.learns_positions else max(arch.positions, rows.positions)
        arch = replace(arch, positions=positions, trained_len=min(rows.trained_len, arch.positions))
    return family, arch


def _implemented(arch: Architecture) -> dict[str, Any]:
    """Options that any config may have, each with the one value that Lacuna implements."""
    # `is_causal` acts on all layers, so no value suits a model with two stacks.
    is_causal = None if arch.encoder_layers and arch.decoder_layers else bool(arch.decoder_layers)
    return {"quantization_config": None, "is_causal": is_causal, "add_cross_attention": False}


def read_weights(
    name: str, family: Family, arch: Architecture
) -> tuple[dict[str, np.ndarray], list[str]]:
    """A model's weights, and the names of the head weights that it lacks. Pickles are not read."""
    if isinstance(arch, ForeignArchitecture):
        return foreign_weights(name, arch)[:2]
    family = family.exporter(arch)
    stock = family.class_of(arch)
    output = None
    theirs = load_quietly(name, partial(_plain_tensors, family, arch) if stock else _read_tensors)
    if theirs is None:
        model, report = load_stock(name, str(stock), dtype="float32", output_loading_info=True)
        stored = model.state_dict().items()
        theirs = {key: t.numpy() for key, t in stored if key not in report["missing_keys"]}
        theirs = family.as_stored(theirs)
        output = model.get_output_embeddings() if arch.predicts_tokens else None
        if any(f"{key}.weight" not in theirs for key, m in model.named_modules() if m is output):
            output = None  # the file holds none, and `transformers` has drawn it at random
    if theirs.get("final_logits_bias", np.zeros(1)).any():
        raise InputError(f"{name} has a final_logits_bias, which cannot be read")
    shapes = arch.shapes()
    weights, lacking = {}, []
    for mapping in family.mappings(arch):
        if all(key in theirs for key in mapping.theirs):
            weights[mapping.ours] = to_ours(mapping, theirs.__getitem__, shapes[mapping.ours])
        elif arch.weights[mapping.ours].part not in ("body", "source"):
            lacking.append(mapping.ours)
        else:
            raise InputError(f"{name} lacks the weight {mapping.theirs[0]}")
    # A file may hold its own copies of tied tensors, and the model then computes with those.
    if output and arch.tied and not output.weight.equal(model.get_input_embeddings().weight):
        raise InputError(f"{name}'s output projection is not tied to its embeddings")
    if output and "output_bias" in weights:
        weights["output_bias"] = output.bias.detach().numpy()
    return weights, lacking


def foreign_weights(
    name: str, arch: ForeignArchitecture
) -> tuple[dict[str, np.ndarray], list[str], list[str]]:
    """As `read_weights`, and the names of the stored weights that the class has no place for."""
    from training.model.foreign import network  # it loads torch

    model, report = load_quietly(name, lambda _, folder: network.load(arch, folder, SAFE_LOADING))
    tensors, declared = network.tensors_of(model), dict(arch.declared)
    lacking = [key for key in declared if key in report["missing_keys"]]
    for key in lacking:  # a user's class may have parts that the model did not
        if declared[key].part == "body" and not arch.code:
            raise InputError(f"{name} lacks the weight {key}")
    if len(set(tensors.values())) > len(declared) + len(arch.copies):
        raise InputError(f"{name}'s output projection is not tied to its embeddings")
    found = (key for key in declared if key not in lacking)
    return (
        {key: tensors[key].detach().float().numpy() for key in found},
        lacking,
        sorted(report["unexpected_keys"]),
    )


def read_whole(name: str, family: Family, arch: Architecture) -> dict[str, np.ndarray]:
    """The weights of a model that is used as it is, and so must have its head."""
    weights, lacking = read_weights(name, family, arch)
    if any(arch.outputs or arch.weights[weight].part != "pair" for weight in lacking):
        what = arch.head.task if arch.head and arch.outputs else "language-model"
        raise InputError(f"{name} has no {what} head: it lacks {', '.join(lacking)}")
    return weights


def _plain_tensors(
    family: Family, arch: Architecture, hf: Any, folder: str
) -> dict[str, np.ndarray] | None:
    """The tensors of a file that `transformers` would take as they are, and otherwise None.

    Its models take seconds to import. They are needed to rename, tie, convert or refuse a tensor.
    """
    file = hf.utils.cached_file(folder, SINGLE, _raise_exceptions_for_missing_entries=False)
    is_untied = "output_bias" in arch.weights and not arch.tied
    if not file or is_untied or "transformers_weights" in read_config(folder):
        return None
    ours, mappings = arch.shapes(), list(family.mappings(arch))
    shapes = {key: their_shape(m, ours[m.ours]) for m in mappings for key in m.theirs}
    body = {key for m in mappings if arch.weights[m.ours].part == "body" for key in m.theirs}
    # Whatever its config says, a T5 without an output projection is given its embeddings as one.
    needed = set(shapes) if family.model_type == "t5" else body
    with suppress(SafetensorError), safe_open(file, "numpy") as stored:
        keys = [key for key in stored.keys() if not key.endswith(".position_ids")]  # noqa: SIM118
        # A file of the body alone lacks the name that the whole model has for it.
        prefix = "" if body <= set(keys) else min(body).partition(".")[0] + "."
        slices = {prefix + key: stored.get_slice(key) for key in keys}
        if needed <= slices.keys() and all(
            tuple(each.get_shape()) == shapes.get(key) and each.get_dtype() in ("F32", "F16")
            for key, each in slices.items()
        ):
            return {prefix + key: np.asarray(stored.get_tensor(key), np.float32) for key in keys}
    return None


def _read_tensors(hf: Any, folder: str) -> dict[str, np.ndarray]:
    """The tensors of an export that no `transformers` class holds."""
    find = partial(hf.utils.cached_file, folder, _raise_exceptions_for_missing_entries=False)
    index = find(INDEX)
    files = set(storage.read_json(index)["weight_map"].values()) if index else {SINGLE}
    return {key: tensor for file in files for key, tensor in load_file(find(file)).items()}
