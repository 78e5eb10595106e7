import re
import shutil
import subprocess

import pytest
import torch
import transformers
import yaml
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode

from data_prep import host
from data_prep.errors import InputError
from pipeline.diagnostics.plan import Hardware, describe, plan
from pipeline.launch import capacity
from pipeline.resolve.defaults import load
from pipeline.resolve.run import preview
from tests.support import ROOT, prepare, small_recipe, words
from training.export.huggingface import config_of
from training.perf import timing


@pytest.mark.parametrize("family", ["gpt2", "bart", "albert"])
def test_flops_are_what_pytorch_counts_in_transformers(family):
    recipe = small_recipe(family, {"objective.mask": 1} if family == "albert" else {})
    arch = recipe.architecture(vocabulary := recipe.expected_vocabulary)
    stored = config_of(recipe.family, arch, vocabulary)
    config = transformers.AutoConfig.for_model(**stored, attn_implementation="eager")
    model, ids = getattr(transformers, stored["architectures"][0])(config), torch.full((1, 32), 9)
    with FlopCounterMode(display=False) as counter:
        model(ids)[0].sum().backward()
    ours = 32 * timing.flops_per_token(arch, recipe.objective, 32)
    assert ours == approx(counter.get_total_flops(), rel=0.01)


def planned(name, keys=(), device="h100", **hardware):
    return plan(load(name, keys), Hardware(device, **hardware))


def test_gpt3_s_arithmetic_is_the_paper_s():
    figures = planned("gpt3-175b")
    assert figures["flops"] / figures["tokens"] * 300e9 == approx(3.14e23, rel=0.04)
    assert figures["recommended"] is None and "cannot fit" in describe(figures)
    assert "may fill 90% of its 79.0 GiB" in figures["warnings"][0]


def test_zero_3_sends_half_as_much_again_as_plain_data_parallelism():
    """ZeRO's paper gives 2, 2, 2 and 3 times the weights. Here, the token table stays whole."""
    figures = planned("gpt3-6.7b", ["cluster.workers=1024", "train.precision=fp32"])
    sent = [row["bytes_sent_per_step"] / 4 / figures["parameters"] for row in figures["stages"]]
    assert sent[:4] == approx([2, 2, 2, 3], rel=0.03)  # the tables and last layer are gathered once


@pytest.mark.parametrize(
    ("name", "workers", "device", "wanted"),
    [
        ("gpt2-small", 8, "h100", {"zero": 1, "tensor_parallel": 1, "offload": False}),
        ("gpt2-xl", 1, "rtx4090", {"offload": True}),
        ("gpt3-6.7b", 64, "h100", {"activation_checkpointing": False}),
        ("gpt3-175b", 1024, "h100", {"zero": 3, "tensor_parallel": 2, "idle_share": 0}),
        ("llama-8b data.seq_len=131072", 8, "h100", {"context_parallel": 2, "offload": False}),
        ("qwen3-30b-a3b", 64, "h100", {"expert_parallel": 2, "offload": False}),
    ],
)
def test_pasting_the_recommendation_gives_its_row(name, workers, device, wanted):
    name, *keys = *name.split(), f"cluster.workers={workers}", "train.gather_within_node=true"
    figures = planned(name, keys, device, network=400)
    assert wanted.items() <= figures["recommended"].items()
    advice = re.search("Recommended: (.*)", describe(figures))[1].split()
    assert advice == figures["recommended_keys"]
    again = planned(name, keys + advice, device, network=400)
    assert again["chosen"] == figures["recommended"] and again["chosen"]["fits"]


# From llm-foundry's table of MPT runs in bf16 under FSDP, at 2,048 tokens a sequence: the GPU,
# its count, Gbit/s for each, layers, width, micro-batch, batch, recomputing, and tokens a second.
PUBLISHED = [
    ("h100", 64, 400, 80, 8192, 8, 2048, True, 66_523),
    ("h100", 32, 400, 48, 7168, 14, 1344, True, 73_860),
    ("h100", 64, 400, 40, 5120, 2, 128, False, 307_209),
    ("h100", 64, 400, 24, 2048, 20, 1280, False, 2_841_754),
    ("a100", 64, 200, 80, 8192, 8, 2048, True, 26_274),
    ("a100-40", 128, 200, 40, 5120, 16, 2048, True, 252_444),
    ("a100-40", 128, 200, 32, 2560, 6, 768, False, 1_220_885),
]


@pytest.mark.parametrize("run", PUBLISHED)
def test_the_time_is_within_a_quarter_of_a_published_run_s(run):
    device, workers, network, layers, width, rows, batch, recomputes, tokens_per_s = run
    model = {"layers": layers, "hidden": width, "heads": width // 128, "window": None}
    train = {"micro_batch_size": rows, "batch_size": batch, "activation_checkpointing": recomputes}
    keys = words({"model": model, "train": train, "cluster.workers": workers})
    estimate = planned("gpt3-6.7b", keys, device, network=network)["chosen"]["tokens_per_s"]
    assert tokens_per_s / estimate == approx(1, abs=0.25)


def test_the_network_is_charged_only_between_nodes():
    def seconds(workers, network):
        keys = [f"cluster.workers={workers}"]
        return planned("gpt3-6.7b", keys, network=network)["chosen"]["seconds"]

    assert seconds(8, 1) == seconds(8, 400)
    assert seconds(16, 1) > 5 * seconds(16, 400)


def test_fp8_gains_what_it_does_in_torchtitan_and_a_narrow_model_is_warned():
    """With row-wise scales its Llama 8B goes from 5,760 to 6,412 tokens a second on each H100."""
    keys = ["cluster.workers=8", "train.batch_size=8", "train.activation_checkpointing=false"]
    usual, ours = (planned("llama-8b", [*keys, f"train.precision={p}"]) for p in ("bf16", "fp8"))
    gain = ours["chosen"]["tokens_per_s"] / usual["chosen"]["tokens_per_s"]
    assert gain == approx(6412 / 5760, abs=0.05) and "bf16" not in str(ours["warnings"])
    assert "bf16 is likely to be faster" in describe(planned("gpt2-small", ["train.precision=fp8"]))
    with pytest.raises(InputError, match="the a100 has no FP8"):
        planned("llama-8b", ["train.precision=fp8"], "a100")


def test_the_bill_and_idle_workers():
    figures = planned("bert-large", ["cluster.workers=1024", "train.milestones=500"], price=2.5)
    chosen = figures["chosen"]
    assert chosen["price"] == approx(2.5 * 1024 * 1_000_000 * chosen["step_seconds"] / 3600)
    assert figures["checkpoint_storage_bytes"] == 8 * 12 * figures["parameters"]
    assert "768 of them get no rows" in figures["warnings"][0]


def test_the_fewest_gpus_fit_and_a_node_less_does_not():
    fewest = planned("gpt3-175b")["fewest_gpus"]
    fitting, smaller = (
        planned("gpt3-175b", [f"cluster.workers={n}"]) for n in (fewest, fewest - 8)
    )
    assert not fitting["recommended"]["offload"] and smaller["recommended"]["offload"]


def test_a_gpu_that_is_not_listed(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"--memory and --tflops.* h100"):
        planned("gpt2-small", device="h1000")
    assert planned("gpt2-small", device="h1000", memory=8, tflops=50)["device"]["flops"] == 50e12
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A10G, 23028'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    figures = planned("gpt2-small", device=None)
    assert figures["device"]["memory"] == 23028 << 20 and "--tflops" in figures["warnings"][-1]


def test_what_fits_by_the_plan_is_not_refused_by_the_run(monkeypatch):
    keys = ["train.precision=fp32", "train.micro_batch_size=1", "data.seq_len=8"]
    needed = planned("gpt2-xl", keys, "cpu")["chosen"]["memory_bytes"]
    recipe = preview(load("gpt2-xl", keys))[0]
    monkeypatch.setattr(host, "memory", lambda: needed)
    capacity.check(recipe)
    monkeypatch.setattr(host, "memory", lambda: needed // 2)
    with pytest.raises(InputError, match="at ZeRO 0 needs"):
        capacity.check(recipe)


def test_the_shards_and_the_passes_once_they_are_made(tmp_path, corpus, pieces):
    recipe = small_recipe("gpt2", {"data.input": corpus, "out": tmp_path, "train.steps": 300})
    before, manifest = plan(recipe, Hardware())["corpus"], prepare(recipe, pieces)
    after = plan(recipe, Hardware())["corpus"]
    assert before["estimated"] and before["tokens"] == approx(manifest.tokens, rel=0.3)
    assert after["shard_bytes"] == sum(
        file.stat().st_size for file in tmp_path.glob("shards/*.tar")
    )
    assert after["passes"] == approx(300 * 7 * 32 / manifest.splits["train"]["tokens"], rel=0.02)


def test_the_corpus_is_listed_once(corpus, monkeypatch):
    monkeypatch.setattr("pipeline.diagnostics.plan.find_files", None)
    assert planned("gpt2-tiny", [f"data.input={corpus}"])["preparation"]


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
