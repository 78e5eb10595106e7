"""A `transformers` folder or hub model, as our architecture and weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from data_prep.errors import InputError
from training.families import FAMILIES
from training.families.base import Family
from training.hub.folders import located
from training.hub.names import to_ours
from training.models.architecture import Architecture

_HEADS = ("head", "pair", "pooler", "output_bias")
_SAME_ACTIVATION = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}


def load_quietly(name: str, load: Callable[[Any, str], Any]) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with located(name) as folder:
        try:
            return load(transformers, folder)
        except Exception as error:  # transformers has no one type for a bad folder or name
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"no model loads from {name}: {cause}") from None


def read_architecture(name: str) -> tuple[str, Architecture]:
    """The model's family and shape, from its config alone."""
    raw = load_quietly(name, lambda hf, folder: hf.PreTrainedConfig.get_config_dict(folder)[0])
    kind = raw.get("model_type")
    fitting = [key for key, family in FAMILIES.items() if family.model_type == kind]
    if not fitting:
        known = ", ".join(dict.fromkeys(family.model_type for family in FAMILIES.values()))
        raise InputError(f"{name} has the architecture {kind!r}. These can be read: {known}.")
    family = raw["lacuna_family"] if raw.get("lacuna_family") in fitting else fitting[0]
    config = load_quietly(name, lambda hf, _: hf.AutoConfig.for_model(**raw).to_dict())
    config = {k: _SAME_ACTIVATION.get(v, v) if isinstance(v, str) else v for k, v in config.items()}
    arch = FAMILIES[family].from_config(config)
    if arch.activation not in ("gelu", "gelu_new"):
        raise InputError(f"{name} has the activation {arch.activation}; only GELU can be read")
    for key, ours in FAMILIES[family].config(arch).items():
        if (
            config.get(key) not in (ours, None) and key != "attention_types"
        ):  # it has many spellings
            raise InputError(f"{name} has {key}={config[key]!r}; only {ours!r} can be read")
    return family, arch


def read_weights(
    name: str, kind: Family, arch: Architecture
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Its weights, and the names of the heads' that it lacks. Pickled weights are not read."""
    model, report = load_quietly(
        name,
        lambda hf, folder: getattr(hf, kind.model_class).from_pretrained(
            folder, dtype="float32", use_safetensors=True, output_loading_info=True
        ),
    )
    theirs = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    if theirs.get("final_logits_bias", np.zeros(1)).any():
        raise InputError(f"{name} has a final_logits_bias, which cannot be read")
    shapes, weights, lacking = arch.shapes(), {}, []
    for link in kind.links(arch):
        if not set(link.theirs) & set(report["missing_keys"]):
            weights[link.ours] = to_ours(link, theirs.__getitem__, shapes[link.ours])
        elif link.ours.startswith(_HEADS):
            lacking.append(link.ours)
        else:
            raise InputError(f"{name} lacks the weight {link.theirs[0]}")
    # A file may hold its own copies of tied tensors, and the model then computes with those.
    output = model.get_output_embeddings()
    if not np.array_equal(output.weight.detach().numpy(), weights["tokens"]):
        raise InputError(f"{name}'s output projection is not tied to its embeddings")
    if "output_bias" in weights:
        weights["output_bias"] = output.bias.detach().numpy()
    return weights, lacking
