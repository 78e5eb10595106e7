"""Exports a model as a folder that `transformers` loads. It needs no torch."""

import math
from typing import Any, BinaryIO

import numpy as np

from data_prep.io import ownership, storage
from data_prep.objectives.base import Vocabulary
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer import published
from training.checkpoint import parts
from training.export import sentences, usage
from training.export.model import TrainedModel, model_card
from training.families import family_of
from training.families.base import Family
from training.families.foreign import OWN_CLASS
from training.families.weight_mapping import ReadWeight, WeightMapping, to_theirs
from training.model.architecture import Architecture

CONFIG, GENERATION, CARD = "config.json", "generation_config.json", "README.md"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TASK, TASK_VERSION = "lacuna_task", 2
"""The key of the config that says what a model was fine-tuned for."""
ROWS = "lacuna_rows"
"""The key of the config that holds the `TrainedRows`."""
BY_MUON = "lacuna_muon"
"""In an export's config: Muon has shaped its weights, in its own run or in one before."""
PROBLEMS = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "regression": "regression",
}
FILE_BYTES = 4 << 30
"""Larger models are written as several files."""
_SLAB_VALUES = 1 << 18
_TOKENIZER = "lacuna_tokenizer"
_TOKENIZER_SOURCE = """from transformers import PreTrainedTokenizerFast


class Tokenizer(PreTrainedTokenizerFast):
    pass  # a subclass, since loading marks the class as remote code
"""


def _users_file(folder: str) -> list[str]:
    """That of a user's own class, which the export's config names."""
    config = storage.join(folder, CONFIG)
    if not ownership.is_json_with(config, OWN_CLASS):
        return []
    return [storage.read_json(config)[OWN_CLASS]["name"].partition(":")[0]]


FOLDER = ownership.Folder(
    r"(generation_|tokenizer_)?config\.json|README\.md|(source_)?tokenizer\.(json|model)"
    r"|lacuna_\w+\.py|model(-\d{5})?\.safetensors(\.index\.json)?"
    rf"|{sentences.FILES}",
    lambda url: ownership.is_json_with(storage.join(url, CONFIG), "lacuna_family"),
    CONFIG,
    _users_file,
)


def write(model: TrainedModel, folder: str) -> None:
    family = family_of(model.family)
    FOLDER.begin(folder)
    write_weights(family, model.arch, model.weight, folder)
    write_tokenizer(model.tokenizer, model.arch, folder, model.input_len)
    write_code(family, model.arch, folder)
    storage.write(storage.join(folder, CARD), model_card(model))
    usage.write(model.usage, folder)
    if "embedder" in model.usage:
        embedder = sentences.Embedder(**model.usage["embedder"])
        sentences.write(embedder, model.arch.hidden, model.arch.length, folder, model.weight)
    generation = model.generation or model.usage.get("generation")
    if generation:
        storage.write_json(storage.join(folder, GENERATION), generation)
    config = config_of(family, model.arch, tokenizers.vocabulary(model.tokenizer))
    if "start" in model.usage:
        config["bos_token_id"] = model.usage["start"][1]
    config["lacuna_family"] = model.trained_as
    if model.is_made_by_muon:
        config[BY_MUON] = True
    if model.rows:
        config[ROWS] = model.rows.model_dump(mode="json")
    if model.task_settings:
        config[TASK]["settings"] = model.task_settings
    storage.write_json(storage.join(folder, CONFIG), config)
    FOLDER.finish(folder)


def write_code(family: Family, arch: Architecture, folder: str) -> None:
    files = family.exported_code(arch)
    if family.overrules_tokenizer(arch):
        # That class would keep only the vocabulary, and give other ids. With an `auto_map`,
        # `transformers` takes the class that the export names, and runs this file only on request.
        files[f"{_TOKENIZER}.py"] = _TOKENIZER_SOURCE
        url = storage.join(folder, tokenizers.CONFIG)
        named = {"AutoTokenizer": [None, f"{_TOKENIZER}.Tokenizer"]}
        storage.write_json(url, storage.read_json(url) | {"auto_map": named})
    for name, source in files.items():
        url = storage.join(folder, name)
        if storage.exists(url) and storage.read(url) != source.encode():
            raise ownership.ForeignError(url)
        storage.write(url, source)


def config_of(family: Family, arch: Architecture, vocabulary: Vocabulary) -> dict[str, Any]:
    return family.exporter(arch).exported_config(arch, vocabulary) | _task_config(arch)


def _task_config(arch: Architecture) -> dict[str, Any]:
    head = arch.head
    if not head or arch.embeds:
        return {}
    ours = {"version": TASK_VERSION, "name": head.task, "unanswerable": head.unanswerable}
    if arch.source_layers:
        keys = ("source_layers", "source_vocab_size")
        ours["source_encoder"] = {key: getattr(arch, key) for key in keys}
    config: dict[str, Any] = {TASK: ours}
    labels = ("score",) if head.task == "choice" else head.labels
    if head.logistic:  # `transformers` knows one output with a sigmoid as one of several labels
        ours["logistic"] = {"kind": head.kind, "labels": list(labels)}
        labels = labels[-1:]
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if head.task == "classify":
        config["problem_type"] = PROBLEMS["multi" if head.logistic else head.kind]
    return config


def write_weights(family: Family, arch: Architecture, weight: ReadWeight, folder: str) -> None:
    groups = _groups(family, arch)
    ours = arch.shapes()
    files: dict[str, str] = {}
    total = 0
    for number, mappings in enumerate(groups, 1):
        name = SINGLE if len(groups) == 1 else f"model-{number:05d}.safetensors"
        shapes = {key: their_shape(m, ours[m.ours]) for m in mappings for key in m.theirs}
        with storage.writing(storage.join(folder, name)) as path, open(path, "wb") as file:
            file.write(parts.safetensors_header(shapes, {"format": "pt"}))
            for mapping in mappings:
                _write_values(mapping, weight, ours[mapping.ours], file)
        files |= dict.fromkeys(shapes, name)
        total += 4 * sum(map(math.prod, shapes.values()))
    if len(groups) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        storage.write_json(storage.join(folder, INDEX), index)


def their_shape(mapping: WeightMapping, ours: tuple[int, ...]) -> tuple[int, ...]:
    ours = mapping.stacked_shape(ours)
    each = (ours[0] // len(mapping.theirs), *ours[1:]) if ours else ()
    return mapping.shape or (each[::-1] if mapping.transposed else each)


def _write_values(
    mapping: WeightMapping, weight: ReadWeight, shape: tuple[int, ...], file: BinaryIO
) -> None:
    """Write one weight. It is transposed a slab at a time, so that it is not held twice."""
    plain = mapping._replace(transposed=False, shape=None)
    for part in to_theirs(plain, lambda name: weight(name).reshape(shape or 1)).values():
        theirs = part.T if mapping.transposed else part
        for slab in np.array_split(theirs, 1 + theirs.size // _SLAB_VALUES):
            file.write(np.ascontiguousarray(slab, "<f4").reshape(-1).data)


def _groups(family: Family, arch: Architecture) -> list[list[WeightMapping]]:
    """The weights of each file. A shared weight counts once for each copy that is written."""
    shapes = arch.shapes()
    groups: list[list[WeightMapping]] = []
    room = 0
    for mapping in family.exporter(arch).mappings(arch):
        size = 4 * math.prod(shapes[mapping.ours])
        if size > room:
            groups.append([])
            room = FILE_BYTES
        groups[-1].append(mapping)
        room -= size
    return groups


def write_tokenizer(
    source: str, arch: Architecture, folder: str, length: int | None = None
) -> None:
    for name in (tokenizers.PIECES, tokenizers.PIPELINE, tokenizers.SOURCE):
        url = storage.join(source, name)
        if storage.exists(url):
            storage.write(storage.join(folder, name), storage.read(url))
    config = published.config_in(source) | {"model_max_length": length or arch.length}
    config.pop("auto_map", None)  # the code that it names is not copied
    storage.write_json(storage.join(folder, tokenizers.CONFIG), config)
