"""The model families. Each is its objectives, an architecture and a `transformers` class."""

from data_prep.objectives.base import Objective
from training.families import (
    albert,
    bart,
    bert,
    foreign,
    gpt,
    llama,
    mass,
    mistral,
    modernbert,
    qwen2,
    qwen3,
    qwen3_moe,
    t5,
    xlnet,
)
from training.families.base import Family

FAMILIES: dict[str, Family] = {
    "gpt1": gpt.Gpt1(),
    "gpt2": gpt.Gpt2(),
    "gpt3": gpt.Gpt3(),
    "llama": llama.Llama(),
    "mistral": mistral.Mistral(),
    "qwen2": qwen2.Qwen2(),
    "qwen3": qwen3.Qwen3(),
    "qwen3_moe": qwen3_moe.Qwen3Moe(),
    "bert": bert.Bert(),
    "roberta": bert.Roberta(),
    "albert": albert.Albert(),
    "distilbert": bert.Distilbert(),
    "modernbert": modernbert.ModernBert(),
    "xlnet": xlnet.Xlnet(),
    "bart": bart.Bart(),
    "mass": mass.Mass(),
    "t5": t5.T5(),
}
FOREIGN = foreign.Foreign()


def family_of(name: str) -> Family:
    """One of ours, or that of all other models, which a user's own class belongs to as well."""
    return FOREIGN if foreign.is_foreign(name) else FAMILIES[name]


def trained_as(family: str, objective: Objective) -> str:
    """The family that says how to use a model: a BART trained on masked spans is a MASS."""
    for name, other in FAMILIES.items():
        has_same_class = other.model_type == family_of(family).model_type
        if has_same_class and type(objective) is other.objectives[0]:
            return name
    return foreign.plain_name(family)
