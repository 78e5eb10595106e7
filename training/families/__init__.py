"""The model families. Each is its objectives, an architecture and a `transformers` class."""

from data_prep.objectives.base import Objective
from training.families.bart import Bart, Mass
from training.families.base import Family
from training.families.bert import Albert, Bert, Distilbert, Roberta
from training.families.gpt import Gpt1, Gpt2, Gpt3
from training.families.xlnet import Xlnet

FAMILIES: dict[str, Family] = {
    "gpt1": Gpt1(),
    "gpt2": Gpt2(),
    "gpt3": Gpt3(),
    "bert": Bert(),
    "roberta": Roberta(),
    "albert": Albert(),
    "distilbert": Distilbert(),
    "xlnet": Xlnet(),
    "bart": Bart(),
    "mass": Mass(),
}


def trained_as(family: str, objective: Objective) -> str:
    """The family that says how to use a model: a BART trained on masked spans is a MASS."""
    for name, other in FAMILIES.items():
        has_same_class = other.model_type == FAMILIES[family].model_type
        if has_same_class and type(objective) is other.objectives[0]:
            return name
    return family
