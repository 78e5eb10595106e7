import re
import shutil
import subprocess

import pytest
import torch
import transformers
import yaml
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode

from data_prep.errors import InputError
from pipeline.diagnostics.plan import plan
from pipeline.diagnostics.plan_output import describe
from pipeline.resolve.defaults import load
from pipeline.resolve.run import preview
from pipeline.resolve.settings import Training
from tests.support import ROOT, prepare, small_recipe
from training.export.huggingface import config_of
from training.perf import costs


@pytest.mark.parametrize("family", ["gpt2", "bart", "albert"])
def test_flops_are_what_pytorch_counts_in_transformers(family):
    recipe = small_recipe(family, {"objective.mask": 1} if family == "albert" else {})
    arch = Training.of(recipe).architecture(vocabulary := Training.of(recipe).expected_vocabulary)
    stored = config_of(recipe.family, arch, vocabulary)
    config = transformers.AutoConfig.for_model(**stored, attn_implementation="eager")
    model, ids = getattr(transformers, stored["architectures"][0])(config), torch.full((1, 32), 9)
    with FlopCounterMode(display=False) as counter:
        model(ids)[0].sum().backward()
    ours = 32 * costs.flops_per_token(arch, recipe.objective, 32)
    assert ours == approx(counter.get_total_flops(), rel=0.01)


def test_gpt3_s_arithmetic_is_the_paper_s():
    figures = plan(*preview(load("gpt3-175b")), "h100")
    assert figures["flops"] / figures["tokens"] * 300e9 == approx(3.14e23, rel=0.04)
    assert figures["recommended"] is None and "cannot fit" in describe(figures)


def test_zero_3_sends_half_as_much_again_as_plain_data_parallelism():
    assert [costs.bytes_sent(1000, zero, 4, 1, "fp32") for zero in (0, 3)] == [6000, 9000]


def test_the_recommendation_is_the_least_that_fits_and_holds_as_a_recipe():
    def recommended(name, workers, device):
        words = [f"cluster.workers={workers}", "train.zero=0"]
        figures = plan(*preview(load(name, words)), device)
        advice = re.search("Recommended: (.*)", describe(figures))[1].split()
        assert plan(*preview(load(name, words + advice)), device)["warnings"] == []
        best = figures["recommended"]
        return best["zero"] > 1, best["offload"], bool(figures["warnings"])

    assert recommended("gpt2-small", 8, "h100") == (False, False, False)
    assert recommended("gpt2-xl", 1, "rtx4090") == (True, True, True)
    with pytest.raises(InputError, match="h100"):
        plan(*preview(load("gpt2-small")), "h1000")


def test_the_shards_and_the_passes_once_they_are_made(tmp_path, corpus, pieces):
    recipe = small_recipe("gpt2", {"data.input": corpus, "out": tmp_path})
    before, manifest = plan(*preview(recipe))["corpus"], prepare(recipe, pieces)
    after = plan(*preview(recipe))["corpus"]
    assert before["estimated"] and before["tokens"] == approx(corpus.stat().st_size / 4.2, abs=1)
    assert after["shard_bytes"] == sum(
        file.stat().st_size for file in tmp_path.glob("shards/*.tar")
    )
    assert after["passes"] == approx(300 * 7 * 32 / manifest.splits["train"]["tokens"], rel=0.02)


def test_the_launchers_name_real_keys():
    job = yaml.safe_load((ROOT / "configs/launchers/rayjob.yaml").read_text())["spec"]
    cluster = load("gpt2-small", job["entrypoint"].split()[3:]).cluster
    [group] = job["rayClusterSpec"]["workerGroupSpecs"]
    [container] = group["template"]["spec"]["containers"]
    assert cluster.workers == group["replicas"] * int(
        container["resources"]["limits"]["nvidia.com/gpu"]
    )
    keys = re.findall(r"cluster\.(\w+)=", (ROOT / "configs/launchers/slurm.sh").read_text())
    assert keys and set(keys) <= set(cluster.model_dump())


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_shell_scripts():
    scripts = [ROOT / ".ci/run", ROOT / "configs/launchers/slurm.sh", *ROOT.glob("scripts/*")]
    checked = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
