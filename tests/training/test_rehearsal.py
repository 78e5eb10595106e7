"""The GPU path at many workers, counted on the `meta` device. Each count has a planted fault."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from pytest import approx

from pipeline.diagnostics.plan import Hardware, plan
from pipeline.resolve.defaults import load
from pipeline.resolve.run import preview

GPT3 = ["gpt3-6.7b", "model.layers=4", "model.hidden=3072", "train.batch_size=2048"]
GPT3 += ["train.micro_batch_size=1", "train.optimizer=muon", "tokenizer.vocab_size=1000"]


def apart(function, *arguments):
    """Call it in a new process, since a rehearsal's patches stay."""
    starter = multiprocessing.get_context("forkserver")
    starter.set_forkserver_preload(["tests.training.preload"])
    with ProcessPoolExecutor(1, starter) as pool:
        return pool.submit(function, *arguments).result()


def rehearsed(words, faults=None):
    from benchmarks.rehearse import rehearse

    if faults:
        faults()
    return rehearse(words[0], words[1:])


def planned(words):
    return plan(load(words[0], words[1:]), Hardware("h100"))["chosen"]


def plant_faults():
    """DeepSpeed's own ways, which the engine replaces, and a few slips."""
    from training.distributed import engine, zero
    from training.kernels import flash
    from training.model import stack
    from training.optim import muon

    config, rounds = engine.deepspeed_config, muon.rounds

    def usual_config(worker):
        usual = config(worker) | {"communication_data_type": "bf16"}
        usual["zero_optimization"] |= {
            "stage3_prefetch_bucket_size": 1,
            "stage3_max_reuse_distance": 10**9,
        }
        return usual

    engine.deepspeed_config = usual_config
    zero.Reducer = zero.wait_on_the_device = lambda *_, **__: None
    zero.Gatherer.weights_changed = lambda _: None  # after which gathers wait for no stream
    flash.takes = lambda _: False
    stack.recomputed = lambda _, *arguments: stack.block(*arguments)
    muon.rounds = lambda weights, _: rounds(weights, 1)


def what_holds(faults):
    words = [*GPT3, "cluster.workers=1024"]
    many = apart(rehearsed, words, faults)
    few = apart(rehearsed, [*GPT3, "cluster.workers=64", "train.batch_size=128"], faults)
    option = planned(words)
    return {
        "memory": option["memory_bytes"] == approx(many["peak_bytes"], rel=0.15),
        "traffic": option["bytes_sent_per_step"] == approx(many["sent_bytes"], rel=0.15),
        "fp32": many["gradients_summed_in"] == ["float32"],
        "waits": many["device_syncs"] == 1,
        "prefetched": many["prefetched"] >= 0.95,
        "paced": many["layers_gathered_ahead"] == 1,
        "operations": many["tensor_ops"] <= 2 * few["tensor_ops"],
        "muon": many["optimizer_flops"] <= few["optimizer_flops"] < 0.2 * few["model_flops"],
        "masks": many["dense_masks"] == 0,
    }


def test_a_thousand_workers_cost_each_no_more_than_a_few():
    holds = what_holds(None)
    assert all(holds.values()), holds


def test_each_count_sees_its_fault():
    holds = what_holds(plant_faults)
    assert not any(holds.values()), holds


@pytest.mark.parametrize(
    "words",
    [
        "bart-large train.zero=1 cluster.workers=64 cluster.tensor_parallel=2",
        "bert-large train.zero=2 cluster.workers=8 train.offload=true",
        "gpt2-large train.zero=3 cluster.workers=16 train.gather_within_node=true",
        "llama-8b train.precision=fp8 data.seq_len=512 cluster.workers=8 cluster.tensor_parallel=2",
        "llama-8b data.seq_len=16384 cluster.workers=16 cluster.context_parallel=16",
    ],
)
def test_the_plan_is_near_the_rehearsal(words):
    words = [*words.split(), "model.layers=4", "train.batch_size=512", "train.micro_batch_size=8"]
    found, option = apart(rehearsed, words), planned(words)
    assert option["memory_bytes"] == approx(found["peak_bytes"], rel=0.15)
    assert option["bytes_sent_per_step"] == approx(found["sent_bytes"], rel=0.15)
    assert (found["device_syncs"], found["dense_masks"], found["compiled"]) == (1, 0, True)
    assert (found["fp8_flops"] > 0.5 * found["model_flops"]) == ("train.precision=fp8" in words)


def test_spread_experts_are_planned_and_their_number_adds_no_operation_or_wait():
    words = ["qwen3-30b-a3b", "model.layers=3", "train.batch_size=64", "train.micro_batch_size=2"]
    words += ["cluster.workers=16", "cluster.expert_parallel=4", "train.optimizer=muon"]
    many, few = (apart(rehearsed, [*words, f"model.experts={count}"]) for count in (128, 32))
    option = planned(words)
    assert option["memory_bytes"] == approx(many["peak_bytes"], rel=0.15)
    assert option["bytes_sent_per_step"] == approx(many["sent_bytes"], rel=0.15)
    assert (many["device_syncs"], many["gradients_summed_in"]) == (1, ["float32"])
    assert many["tensor_ops"] <= 1.1 * few["tensor_ops"]  # ZeRO's buckets fill sooner


def kernels_of_a_compiled_step():
    """The kernel benchmark without Inductor, which would need the CUDA build of PyTorch."""
    from benchmarks import kernels, meta_compiler

    meta_compiler.install = lambda _: torch.compiler.set_stance(force_backend="aot_eager")
    keys = "model.layers=2 model.hidden=256 model.heads=4 model.kv_heads=2 model.ffn=512"
    keys += " train.batch_size=10 train.micro_batch_size=2 data.seq_len=4096"
    return kernels.estimate("llama-1b", keys.split(), [])


def test_a_compiled_step_has_the_same_graphs_for_any_documents():
    found = apart(kernels_of_a_compiled_step)
    # The block, the last norm and the loss.
    assert (found["graphs"], found["later_graphs"], found["graph_breaks"]) == (3, 0, 0)
    assert 1000 < found["span"] < 3000
    rows = {row["name"]: row for row in found["kernels"]}
    assert rows["_flash_attention_forward"]["launches"] == 2
    assert rows["addmm"]["launches"] == 3  # the later chunks add to the table's gradient
    weights = 2 * 256 * (256 + 2 * 128 + 256 + 3 * 512) + 256 * 128256
    assert rows["mm"]["flops"] + rows["addmm"]["flops"] == approx(6 * weights * 8192, rel=0.01)
    attention = sum(row["flops"] for row in rows.values() if row["kind"] == "attention")
    assert attention == approx(2 * 14 * 256 * found["span"] / 2 * 8192, rel=0.01)


def graphs_of_a_split_block():
    from benchmarks import meta_gpu
    from training.model.block import block
    from training.model.context import Context
    from training.parallel.tensor import TensorGroup

    meta_gpu.install(0, 2, 1 << 30, print)
    arch = preview(load("bart-base"))[0].architecture()

    def tensor(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)

    weights = {
        name.removeprefix("decoder.0."): tensor(*weight.local_shape(2))
        for name, weight in arch.weights.items()
        if weight.layer == "decoder.0"
    }
    mask = torch.ones(2, 1, 1, 48, dtype=torch.bool, device="meta")
    group = TensorGroup(0, 2, torch.distributed.group.WORLD.group_name)
    layer = arch.layer("decoder", 0)._replace(reach=8)
    context = Context(arch, layer, 0.1, group, True, None, tensor(2, 48, 768), mask)
    graphs = []

    def keep(graph, _):
        graphs.append(str(graph.graph))
        return graph

    compiled = torch.compile(block, fullgraph=True, backend=keep)
    compiled(tensor(2, 32, 768), weights, context)[0].sum().backward()
    return graphs


def test_a_block_s_gpu_branch_is_one_graph():
    [graph] = apart(graphs_of_a_split_block)
    assert graph.count("target=torch.ops.aten._flash_attention_forward") == 2
