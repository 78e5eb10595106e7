"""What only a mixture of experts does. The tests of all families have the rest."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from pytest import approx
from safetensors.numpy import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from pipeline.resolve.defaults import load
from pipeline.run.folder import RunFolder
from tests.support import words
from tests.training.commands import column
from tests.training.reference import (
    first_weights,
    our_model,
    rough_weights,
    their_balance,
    their_model,
)
from tests.training.without_deepspeed import one_pass
from training.data.order import Rows
from training.families import FAMILIES
from training.kernels import grouped
from training.model.context import Context
from training.model.mixture import Mixture
from training.tasks.base import tensors
from training.tasks.for_job import task_of
from training.trackers.base import numbers_in

IDS = torch.randint(5, 600, (2, 12), generator=torch.Generator().manual_seed(0))
QUICK = {"cluster.device": "cpu", "train.precision": "fp32", "train.keep_best": False}


def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


@pytest.fixture
def start(commands, text):
    def run(recipe, keys):
        keys = text | QUICK | {"out": commands.path()} | keys
        return commands.json("run", recipe, *words(keys))

    return run


def test_the_metrics_and_the_report_count_each_experts_tokens(plain_run, pool, commands):
    """Two workers take seven rows in passes of three, so some are fillers."""
    keys = {"model.experts": 400, "model.ffn": 4}
    run = plain_run("qwen3_moe", keys, steps=1, zero=3, micro_batch_size=3)
    run.changed(activation_checkpointing=True).train(pool(2))
    job = run.job
    model = their_model(
        run.recipe.family, job.arch, run.manifest.vocabulary, first_weights(job.arch)
    )
    rows = list(map(Rows(job.shards, run.manifest, job.objective, job.seed).train, range(7)))
    tokens = torch.zeros(2, 400, dtype=torch.int64)
    for row in rows:
        output = model(torch.tensor(row["original"][None, :-1]).long(), output_router_logits=True)
        for layer, scores in enumerate(output.router_logits):
            tokens[layer] += scores.topk(2).indices.flatten().bincount(minlength=400)
    loads, dead = (400 * tokens.amax(1) / tokens.sum(1)).tolist(), (tokens == 0).sum(1).tolist()

    assert run.column("expert_tokens") == [tokens.tolist()] and min(dead) > 0
    assert run.column("expert_load") == [approx(loads, abs=1e-3)]
    assert run.column("dead_experts") == [sum(dead)]
    assert run.column("balance_loss") == [approx(their_balance(model, rows).item(), abs=1e-4)]
    assert run.column("loss") == run.column("token_loss")
    assert numbers_in({"expert_load": loads})["expert_load/1"] == loads[1]
    commands("report", run.recipe.out)
    page = Path(run.folder.report).read_text()
    assert f'<td>1<td class="number">{loads[1]:.2f}<td class="number">{dead[1]}<td>' in page
    assert 'alt="Dead experts, by step"' in page


@pytest.mark.parametrize("compiled", [False, True])
def test_balancing_ignores_padding_and_the_other_rows(new_run, monkeypatch, compiled):
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile(f, backend="aot_eager", fullgraph=True)
    )
    run = new_run("qwen3_moe", {"model.layers": 1})
    job, vocabulary, weights = run.job, run.manifest.vocabulary, rough_weights(run.job.arch)
    whole = map(Rows(job.shards, run.manifest, job.objective, 0).train, range(3))
    rows = [{"original": row["original"][:n]} for row, n in zip(whole, (33, 4, 18), strict=True)]
    ours = our_model(job.arch, weights, compiled=compiled)
    task = task_of(job, vocabulary, torch.device("cpu"), torch.float32)
    batch = task.collate(rows, 5)
    balance = task.losses(ours, tensors(batch.arrays, "cpu"))[1] / batch.counts[1]
    theirs = their_model(run.recipe.family, job.arch, vocabulary, weights)
    expected = their_balance(theirs, rows)
    (balance + expected).backward()
    assert_close(balance, expected)
    assert_close(
        ours.decoder[0].ffn_router_weight.grad, theirs.model.layers[0].mlp.gate.weight.grad
    )


def test_a_gpu_needs_no_value_and_the_same_operations_for_any_number_of_experts(monkeypatch):
    """A tensor on `meta` has no values, so reading one would raise."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # it knows no `meta`

    def operations(experts):
        arch = replace(load("qwen3-30b-a3b").architecture(), experts=experts)
        with torch.device("meta"):
            shapes = {name: each.shape for name, each in Mixture().weights(arch).items()}
            weights = {n: torch.empty(s).bfloat16().requires_grad_() for n, s in shapes.items()}
            x, real = torch.empty(2, 64, 2048).bfloat16(), torch.ones(2, 64, dtype=torch.bool)
        context = Context(arch, arch.layer("decoder", 0), real=real)
        found = []

        class Listing(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                found.append(op.name())
                return op(*args, **kwargs or {})

        with Listing():
            output, losses = Mixture()(x.requires_grad_(), weights, context)
            (output.sum() + losses["balance"].sum()).backward()
        return found

    assert operations(16) == operations(128)
    assert operations(16).count("aten::_grouped_mm") == 6


@pytest.mark.parametrize("masks", [False, True])
def test_an_expert_without_tokens_gets_no_gradient(monkeypatch, masks):
    monkeypatch.setattr(grouped, "_leaves_empty_groups", lambda _: masks)
    x, weight = torch.randn(5, 8), torch.randn(4, 8, 8, requires_grad=True)
    grouped.grouped_linear(x, weight, torch.tensor([0, 2, 2, 5]).int()).sum().backward()
    sums = [0 * x[0], x[:2].sum(0), 0 * x[0], x[2:].sum(0)]
    assert_close(weight.grad, torch.stack(sums)[:, None].expand(4, 8, 8))


def test_a_user_s_experts_hold_when_the_command_names_the_family(tmp_path):
    (file := tmp_path / "my.yaml").write_text("extends: qwen3-tiny\nmodel: {experts: 32}")
    assert load(str(file), ["model.family=qwen3_moe"]).architecture().experts == 32


def test_a_lone_copy_of_a_dense_layer_is_refused(commands):
    keys = f"model.init={commands.model('qwen3')}", "model.active_experts=1"
    assert "could then not learn" in commands("plan", "qwen3-moe-tiny", *keys, status=2).stderr


def test_flops_and_sizes_count_the_active_experts():
    assert load("qwen3-30b-a3b").architecture().active_parameters == 3_353_032_704
    arch = load("qwen3-moe-tiny").architecture()
    config = transformers.Qwen3MoeConfig(**FAMILIES["qwen3_moe"].config(arch))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    with FlopCounterMode(display=False) as counter:
        model(IDS).logits.sum().backward()
    assert arch.flops(12, 1) * IDS.numel() == approx(counter.get_total_flops(), rel=1e-3)


def test_a_budget_counts_the_active_parameters_and_a_size_all(commands):
    def planned(*keys):
        return commands.json("plan", "qwen3-moe-tiny", *keys, "--device", "cpu")

    few, many = (planned("train.budget=1e13", f"model.experts={n}") for n in (6, 60))
    assert many["parameters"] > 2 * few["parameters"]
    assert many["steps"] == approx(few["steps"], rel=0.05)
    assert planned("model.size=20M")["parameters"] == approx(20e6, rel=0.1)


def test_a_dense_model_becomes_a_mixture_that_teaches_it_again(commands, start, text):
    dense, still = commands.model("qwen3"), {"train.lr": 0, "train.steps": 2}
    before = start("qwen3-tiny", still | {"model.init": dense})
    after = start("qwen3-moe-tiny", still | {"model.init": dense, "model.experts": 5})
    for name in ("loss", "valid_loss"):
        assert column(after, name)[-1] == approx(column(before, name)[-1], abs=1e-5)
    assert "model.layers.1.mlp.experts.4.up_proj.weight" in load_file(
        f"{after['model']}/model.safetensors"
    )
    assert " active)" in Path(after["model"], "README.md").read_text()
    assert_close(logits(after["model"]), logits(dense), atol=1e-4, rtol=0)

    student = one_pass(commands.distill, after["model"], text | {"model.layers": 2}).result["model"]
    assert json.loads(Path(student, "config.json").read_text())["model_type"] == "qwen3"
    assert_close(logits(student), logits(dense), atol=1e-4, rtol=0)


@pytest.fixture
def published(commands):
    """As `transformers` writes one, with its defaults, in bf16 and in several files."""
    folder = commands.model("qwen3")
    (folder / "model.safetensors").unlink()
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 600}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=11, initializer_range=0.3)
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(
        folder, max_shard_size="20KB"
    )
    return folder


def test_a_published_mixture_is_continued_with_its_own_experts(start, published):
    result = start("qwen3-moe-tiny", {"model.init": published, "train.lr": 0})
    model = RunFolder.at(result["out"]).recipe().model
    assert (model.family, model.experts, model.active_experts) == ("qwen3_moe", 11, 8)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    assert_close(logits(result["model"]), theirs(IDS).logits, atol=1e-4, rtol=0)


def test_a_run_that_took_it_as_a_foreign_model_goes_on(commands, start, published):
    keys = {"model.init": published, "train.steps": 2, "out": commands.path()}
    with mock.patch.object(FAMILIES["qwen3_moe"], "model_type", "unknown"):
        start("qwen3-tiny", keys | {"train.stop_at": 1})
    result = start("qwen3-tiny", keys | {"train.stop_at": None})
    assert RunFolder.at(result["out"]).recipe().model.family == "transformers"
    assert column(result, "step") == [1, 2]
    again = start("qwen3-tiny", {"model.init": result["model"], "train.lr": 0})
    assert RunFolder.at(again["out"]).recipe().model.family == "qwen3_moe"
    assert_close(logits(again["model"]), logits(result["model"]))


@pytest.mark.parametrize(
    ("family", "key", "cause"),
    [
        (None, "model.active_experts=99", "must be at most model.experts"),
        (None, "train.precision=fp8", "a mixture of experts have no FP8 kernel"),
        ("qwen3", "model.active_experts=99", "must be at most model.experts"),
        ("llama", "model.experts=4", "only a qwen3 can become a mixture"),
        ("qwen3_moe", "model.experts=4", "model.experts=4 cannot hold"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(commands, text, family, key, cause):
    keys = (
        text | {"out": commands.path()} | ({"model.init": commands.model(family)} if family else {})
    )
    assert cause in commands("run", "qwen3-moe-tiny", *words(keys), key, status=2).stderr


def test_gguf_is_refused_gates_that_llama_cpp_would_scale(commands, published):
    said = commands("export", published, "--format=gguf", "--to", commands.path(), status=2)
    assert "norm_topk_prob=false" in said.stderr
