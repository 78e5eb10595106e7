"""Models on their way out to `transformers` folders, and back in."""

import json
from dataclasses import replace

import huggingface_hub.constants
import numpy as np
import pytest
import torch
import transformers

from data_prep.errors import InputError
from data_prep.objectives.base import Vocabulary
from data_prep.tasks.base import Head
from pipeline.run.folder import RunFolder, RunState
from tests.support import small_recipe
from tests.training.reference import rough_weights
from training.export import huggingface, importing
from training.export.importing import read_model, read_weights, read_whole
from training.export.locate import located
from training.families import FAMILIES

VOCABULARY = Vocabulary(600, (), 2, 0, 1)


def export(folder, family, arch):
    folder.mkdir()
    huggingface.write_weights(family, arch, rough_weights(arch).__getitem__, str(folder))
    (folder / "config.json").write_text(json.dumps(huggingface.config_of(family, arch, VOCABULARY)))
    return str(folder)


def imported(folder):
    family, arch = read_model(folder)
    return read_whole(folder, FAMILIES[family], arch)


@pytest.mark.parametrize(
    ("family", "share", "head"),
    [
        *(("albert", share, None) for share in ("all", "attention", "ffn", "none")),
        ("albert", "ffn", Head(task="classify", labels=("a", "b"))),
        *((family, None, None) for family in ("gpt3", "roberta", "xlnet", "bart")),
        ("bart", None, Head(task="tag", labels=("a", "b"))),  # which no class holds
    ],
)
def test_a_model_above_the_limit_of_one_file_is_whole(monkeypatch, tmp_path, family, share, head):
    recipe = small_recipe(family, {"model.layers": 8, "model.share": share})
    arch = recipe.architecture(VOCABULARY)
    arch = recipe.family.with_head(arch, head) if head else arch
    one = export(tmp_path / "one", recipe.family, arch)
    # With partly shared layers the parameters are below this limit, and their copies above it.
    limit = (tmp_path / "one/model.safetensors").stat().st_size * 3 // 4
    monkeypatch.setattr(huggingface, "FILE_BYTES", limit)
    several = export(tmp_path / "several", recipe.family, arch)

    assert len(list((tmp_path / "several").glob("*.safetensors"))) > 1
    np.testing.assert_equal(imported(several), imported(one))
    if name := recipe.family.class_of(arch):
        load = getattr(transformers, name).from_pretrained
        model, report = load(several, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(model.state_dict(), load(one).state_dict(), atol=0, rtol=0)


def test_a_weight_above_the_limit_gets_a_file_of_its_own(monkeypatch, tmp_path):
    recipe = small_recipe("gpt2", {})
    arch = replace(recipe.architecture(VOCABULARY), decoder_layers=1)
    monkeypatch.setattr(huggingface, "FILE_BYTES", 1)
    folder = export(tmp_path / "model", recipe.family, arch)
    np.testing.assert_equal(imported(folder), rough_weights(arch))


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    """An empty cache of hub models, and an empty working folder."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


@pytest.mark.parametrize("key", ["model:\n  init", "teacher"])
def test_a_run_named_after_a_hub_owner_hides_only_mistyped_paths(hub_cache, key):
    assert located("acme/base") == "acme/base"
    RunFolder.at("acme").record(RunState(f"version: 1\n{key}: acme/base\n"))
    assert located("acme/base") == "acme/base"
    for mistyped in ("acme/modle", "acme/bas", "./base", "a/b/c"):
        with pytest.raises(InputError, match=f"{mistyped} does not exist"):
            located(mistyped)


def test_a_model_that_was_fetched_stays_a_hub_name_beside_any_folder(hub_cache, tmp_path):
    (tmp_path / "acme/first-try").mkdir(parents=True)
    with pytest.raises(InputError, match="taken for a path, since acme is here"):
        located("acme/base")
    for path, text in {"refs/main": "abc", "snapshots/abc/config.json": "{}"}.items():
        file = hub_cache / "models--acme--base" / path
        file.parent.mkdir(parents=True)
        file.write_text(text)
    assert located("acme/base") == "acme/base"


@pytest.mark.hub
@pytest.mark.parametrize("out", ["albert", "albert/first"])
def test_a_run_may_take_the_name_of_the_hub_owner(commands, corpus, monkeypatch, tmp_path, out):
    monkeypatch.chdir(tmp_path)
    given = ["model.init=albert/albert-base-v2", f"out={out}", f"data.input={corpus}"]
    small = ["data.max_documents=9", "data.seq_len=16", "train.steps=1", "train.batch_size=1"]
    assert commands.json("run", "albert-tiny", *given, *small, "train.eval_examples=1")["step"] == 1


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama", "modernbert"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_plain_file_is_read_without_their_model_and_gives_the_same(
    monkeypatch, tmp_path, family, dtype
):
    recipe = small_recipe(family, {})
    arch = recipe.architecture(VOCABULARY)
    whole, body = export(tmp_path / "whole", recipe.family, arch), str(tmp_path / "body")
    model = getattr(transformers, recipe.family.class_of(arch)).from_pretrained(whole, dtype=dtype)
    model.base_model.save_pretrained(body)
    for folder in (whole, body):
        with monkeypatch.context() as patch:
            patch.setattr(importing, "_plain_tensors", lambda *_: None)
            theirs = read_weights(folder, recipe.family, arch)
        with monkeypatch.context() as patch:
            patch.delattr(importing, "load_stock")
            np.testing.assert_equal(read_weights(folder, recipe.family, arch), theirs)


def test_an_untied_t5_that_stores_no_output_projection_uses_its_embeddings(tmp_path):
    recipe = small_recipe("t5", {"model.tied": False})
    arch, body = recipe.architecture(VOCABULARY), str(tmp_path / "body")
    whole = export(tmp_path / "whole", recipe.family, arch)
    transformers.T5Model.from_pretrained(whole).save_pretrained(body)
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(body).lm_head.weight
    [output] = [m.ours for m in recipe.family.mappings(arch) if m.theirs == ("lm_head.weight",)]
    np.testing.assert_array_equal(read_whole(body, recipe.family, arch)[output], theirs.detach())
