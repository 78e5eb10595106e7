"""Uses a model as a GPU would, beside the same on a CPU in fp32."""

from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from data_prep.settings import DataSettings
from data_prep.tasks.base import Example
from data_prep.tasks.settings import TaskSettings
from pipeline import display
from training.eval import lm
from training.eval.prompts import Prompt
from training.families import FAMILIES
from training.inference import files, generate, load
from training.inference.predict import Predictor

CPU = torch.device("cpu")
WIDE = {"model.hidden": 64, "model.heads": 2}
"""Heads of a width that flash attention takes."""
TEXTS = ["The class of an object is its type.", "A name", "The value is a list of the modules."]


class Operators(TorchDispatchMode):
    """Records the name of each, and the device and the type of each matrix product."""

    def __init__(self):
        super().__init__()
        self.names, self.products = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name())
        if op.name() in ("aten::mm", "aten::addmm", "lacuna::onednn_product"):
            self.products.add((args[1].device.type, args[1].dtype))
        return op(*args, **kwargs or {})


def _uses(commands, corpus, family):
    """Each command that suits the family, as a function that gives its numbers or its text."""
    model = str(commands.model(family, **WIDE))
    objective = FAMILIES[family].objectives[0]
    file = commands.file([{"text": text} for text in TEXTS])

    def loss():
        data = DataSettings(input=str(corpus), max_documents=1, seq_len=32)
        return lm.score_text(model, data, display)["loss"]

    def options():
        prompts = [Prompt([("", text) for text in TEXTS], 0, None)]
        return lm.score_benchmark("blimp", model, prompts, None, display)[1][0]["log_probabilities"]

    def vectors():
        to = str(commands.path().with_suffix(".npy"))
        files.embed(model, DataSettings(input=str(file)), to, display, map)
        return np.load(to)

    def summaries():
        task = TaskSettings.model_validate({"name": "summarize", "target_len": 3, "beams": 2})
        return str(Predictor.load(model, task, 32).predict([Example("", text) for text in TEXTS]))

    def text():
        prompt = "The class" if objective.loss == "causal_lm" else "The <mask> is"
        return generate.generate(model, prompt, 3, 0, 0)

    return {
        "t5": [loss, options, summaries, text],
        "bart": [loss, summaries, text],
        "xlnet": [loss, options, text],
    }.get(family, [loss, options, vectors, text])


def on(device, dtype, use):
    """What `use()` gives where models are placed so, and its operators."""

    def placement():
        return load.Placement(device, dtype)

    patches = [mock.patch.object(module, "placement", placement) for module in (load, generate)]
    with patches[0], patches[1], Operators() as operators:
        return use(), operators


def assert_is_as_in_fp32(commands, corpus, family, device):
    """Returns the operators of each use in bf16 on the device."""
    found = {}
    for use in _uses(commands, corpus, family):
        name = use.__name__
        ours, found[name] = on(device, torch.bfloat16, use)
        types = {torch.bfloat16} if name == "vectors" else {torch.bfloat16, torch.float32}
        assert found[name].products == {(device.type, each) for each in types}, name
        if not isinstance(ours, str):  # a near tie may go either way
            expected, _ = on(CPU, torch.float32, use)
            error = np.linalg.norm(np.subtract(ours, expected)) / np.linalg.norm(expected)
            assert error < (0.1 if name == "vectors" else 0.02), name
    return found
