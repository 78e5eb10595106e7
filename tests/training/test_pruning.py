"""A narrower student that is cut from its teacher."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from pipeline.run.folder import RunFolder
from tests.training.without_deepspeed import one_pass
from training.checkpoint import imported
from training.families import FAMILIES


@pytest.fixture
def text(text):
    return text | {"distill.narrower": "pruned"}


def test_the_heads_and_neurons_that_do_nothing_are_the_ones_cut(commands, text):
    shape = {"model.heads": 4, "model.kv_heads": 2, "model.ffn": 40, "model.layers": 2}
    teacher = commands.model("qwen3", **shape)
    weights = load_file(teacher / "model.safetensors")
    for layer, idle_heads in enumerate([(0, 3), (1, 2)]):
        for head in idle_heads:
            weights[f"model.layers.{layer}.self_attn.o_proj.weight"][:, 8 * head : 8 * head + 8] = 0
        weights[f"model.layers.{layer}.mlp.up_proj.weight"][layer::2] = 0
    save_file(weights, teacher / "model.safetensors", {"format": "pt"})

    half = shape | {"model.heads": 2, "model.ffn": 20}
    student = one_pass(commands.distill, teacher, text | half).result["model"]
    ids = torch.randint(5, 600, (2, 12))
    ours, theirs = map(transformers.AutoModelForCausalLM.from_pretrained, (student, teacher))
    assert ours.num_parameters() < theirs.num_parameters()
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"xlnet", "gpt1", "distilbert"}))
def test_each_of_a_students_weights_is_a_part_of_its_teachers(commands, text, family):
    teacher = commands.model(family)
    narrow = {"model.hidden": 20, "model.heads": 2, "distill.stored_logits": False}
    narrow |= {"model.family": family} if family == "qwen3_moe" else {}
    run = RunFolder.at(one_pass(commands.distill, teacher, text | narrow).result["out"])
    ours, theirs = imported.weights(run.init), imported.weights(run.teacher)
    assert {name: weight.shape for name, weight in ours.items()} == run.recipe().imported.shapes()
    places = ours.pop("projection_weight")
    if family == "bert":  # whose positions have gained the first segment
        del ours["encoder_positions"]
    values = np.concatenate([weight.ravel() for weight in theirs.values()])
    assert all(np.isin(weight, values).all() for weight in ours.values())
    assert family == "albert" or np.array_equal(theirs["tokens"] @ places, ours["tokens"])


@pytest.mark.parametrize(("losses", "kept"), [((2, 1), 3), ((1, 2), 4)])
def test_idle_layers_are_dropped_unless_spread_ones_start_better(commands, text, losses, kept):
    teacher = commands.model("llama", **{"model.layers": 5})
    weights = load_file(teacher / "model.safetensors")
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        for layer in (2, 4):
            weights[f"model.layers.{layer}.{name}.weight"][:] = 0
    save_file(weights, teacher / "model.safetensors", {"format": "pt"})
    with mock.patch("training.eval.student.first_loss", side_effect=losses):
        result = one_pass(commands.distill, teacher, text | {"model.layers": 3}).result
    ours, name = (
        load_file(f"{result['model']}/model.safetensors"),
        "model.layers.{}.mlp.up_proj.weight",
    )
    assert np.array_equal(ours[name.format(2)], weights[name.format(kept)])


def test_a_student_can_start_from_the_lower_layers(commands, text):
    teacher = commands.model("gpt2", **{"model.layers": 4})
    result = one_pass(commands.distill, teacher, text | {"distill.layers": "lower"}).result
    ours, theirs = (load_file(f"{m}/model.safetensors") for m in (result["model"], teacher))
    assert len(ours) < len(theirs)
    assert all(np.array_equal(weight, theirs[name]) for name, weight in ours.items())
