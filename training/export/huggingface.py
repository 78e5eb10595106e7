"""Weights as a folder that `transformers` loads. It needs no torch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from data_prep.io import ownership, storage
from data_prep.objectives.base import Vocabulary
from data_prep.tokenizer import folder as tokenizer_files
from training.architecture import Architecture
from training.checkpoint.checkpoints import write_tensors
from training.export.model import TrainedModel
from training.families.base import Family
from training.families.weight_mapping import WeightMapping, to_theirs

CONFIG, GENERATION, CARD = "config.json", "generation_config.json", "README.md"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TASK, TASK_VERSION = "lacuna_task", 1
"""The key of the config that says what a model was fine-tuned for."""
WITH_SOURCE = "_with_source_encoder"
"""Ends the `model_type`, so that `transformers` refuses what it would load without that part."""
PROBLEMS = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "regression": "regression",
}
FILE_BYTES = 4 << 30
"""Larger models are written as several files, so that no more than this is held at once."""


FOLDER = ownership.Folder(
    r"(generation_|tokenizer_)?config\.json|README\.md|(source_)?tokenizer\.(json|model)"
    r"|model(-\d{5})?\.safetensors(\.index\.json)?",
    lambda url: ownership.is_json_with(storage.join(url, CONFIG), "lacuna_family"),
    CONFIG,
)


def write(model: TrainedModel, folder: str) -> None:
    FOLDER.begin(folder)
    write_weights(model.family, model.arch, model.weight, folder)
    write_tokenizer(model.tokenizer, model.arch, folder)
    storage.write(storage.join(folder, CARD), model.card)
    if model.generation:
        storage.write_json(storage.join(folder, GENERATION), model.generation)
    config = config_of(model.family, model.arch, tokenizer_files.vocabulary(model.tokenizer))
    config["lacuna_family"] = model.lacuna_family
    if model.task_settings:
        config[TASK]["settings"] = model.task_settings
    storage.write_json(storage.join(folder, CONFIG), config)
    FOLDER.finish(folder)


def config_of(family: Family, arch: Architecture, vocabulary: Vocabulary) -> dict[str, Any]:
    family = family.exporter(arch)
    config = family.config(arch) | dict.fromkeys(family.dropouts, arch.dropout)
    config |= {
        "architectures": [name] if (name := family.class_of(arch)) else [],
        "model_type": family.model_type + WITH_SOURCE * bool(arch.source_layers),
        "dtype": "float32",
        "bos_token_id": vocabulary.bos,
        "eos_token_id": vocabulary.eos,
        "pad_token_id": vocabulary.pad,
    }
    if config.get("is_encoder_decoder"):
        config["decoder_start_token_id"] = vocabulary.decoder_start
        config["forced_eos_token_id"] = vocabulary.eos
    return config | _task_config(arch)


def _task_config(arch: Architecture) -> dict[str, Any]:
    if not (head := arch.head):
        return {}
    ours = {"version": TASK_VERSION, "name": head.task, "unanswerable": head.unanswerable}
    if arch.source_layers:
        keys = ("source_layers", "source_vocab_size")
        ours["source_encoder"] = {key: getattr(arch, key) for key in keys}
    config: dict[str, Any] = {TASK: ours}
    if labels := ("score",) if head.task == "choice" else head.labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    return config | ({"problem_type": PROBLEMS[head.kind]} if head.task == "classify" else {})


def write_weights(
    family: Family, arch: Architecture, weight: Callable[[str], np.ndarray], folder: str
) -> None:
    groups = _groups(family, arch)
    files: dict[str, str] = {}
    total = 0
    for number, links in enumerate(groups, 1):
        name = SINGLE if len(groups) == 1 else f"model-{number:05d}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        for link in links:
            tensors |= to_theirs(link, weight)
        with storage.writing(storage.join(folder, name)) as path:
            write_tensors(tensors, path, format="pt")
        files |= dict.fromkeys(tensors, name)
        total += sum(tensor.nbytes for tensor in tensors.values())
    if len(groups) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        storage.write_json(storage.join(folder, INDEX), index)


def _groups(family: Family, arch: Architecture) -> list[list[WeightMapping]]:
    """The weights of each file. A shared weight counts once for each copy that is written."""
    shapes = arch.shapes()
    groups: list[list[WeightMapping]] = []
    room = 0
    for link in family.exporter(arch).links(arch):
        size = 4 * math.prod(shapes[link.ours])
        if size > room:
            groups.append([])
            room = FILE_BYTES
        groups[-1].append(link)
        room -= size
    return groups


def write_tokenizer(source: str, arch: Architecture, folder: str) -> None:
    for name in (tokenizer_files.PIECES, tokenizer_files.PIPELINE, tokenizer_files.SOURCE):
        if storage.exists(url := storage.join(source, name)):
            storage.write(storage.join(folder, name), storage.read(url))
    config = storage.read_json(storage.join(source, tokenizer_files.CONFIG))
    if not arch.relative:
        config["model_max_length"] = arch.positions
    storage.write_json(storage.join(folder, tokenizer_files.CONFIG), config)
