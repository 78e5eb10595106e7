"""What a worker does differently on a GPU, checked without one."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

from data_prep.errors import RunError
from data_prep.tasks.base import EMBED, Head
from pipeline.resolve import jobs
from pipeline.resolve.defaults import load
from tests.training.placed import CPU, assert_is_as_in_fp32, on
from tests.training.pool import run_loop
from tests.training.reference import rough_weights
from training.inference.load import inference, placed, placement
from training.kernels import dropout
from training.model.architecture import Architecture
from training.model.making import with_weights
from training.parallel.tensor import ALONE, TensorGroup
from training.perf import timing
from training.perf.devices import known_gpu
from training.tasks.finetune import Embedding

ENCODER = {"vocab_size": 50, "hidden": 16, "heads": 2, "ffn": 32, "positions": 8, "dropout": 0}
ENCODER |= {"encoder_layers": 1}


def is_deterministic_in(context, device, runs):
    return [
        run_loop(context, device, job) and torch.are_deterministic_algorithms_enabled()
        for job in runs
    ]


def test_each_run_sets_determinism_for_itself(new_run, pool):
    runs = [new_run("gpt2", steps=1, deterministic=each).job for each in (True, False)]
    assert pool(1).call(is_deterministic_in, runs) == [[True, False]]


class Draws(TorchDispatchMode):
    """Records the seed of each mask that is drawn on `meta`: its own, or else the device's."""

    def __init__(self, device_seed):
        super().__init__()
        self.seeds, self._device_seed = [], device_seed

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() == "lacuna::shared_keep":
            self.seeds.append(int(args[0]))
        elif "bernoulli" in op.name() or "dropout" in op.name():
            self.seeds.append(self._device_seed)
        return op(*args, **kwargs or {})


def test_a_split_model_s_workers_share_only_the_masks_of_what_they_share():
    x, found = torch.empty(2, 8, device="meta"), []
    for group in TensorGroup(0, 2), TensorGroup(1, 2), ALONE:
        with mock.patch("torch.cuda.manual_seed") as seed_device:
            dropout.seed_dropout(5, group)
        with Draws(seed_device.call_args.args[0] if seed_device.called else 5) as draws:
            dropout.dropout(x, 0.1, group)  # neurons, which draw as attention's kernels do
            dropout.dropout(x, 0.1)
            dropout.dropout_add(x, x, 0.1)
        found.append(draws.seeds)
    first, second, alone = found
    assert first[1:] == second[1:] and len({*first, *second}) == 4
    assert alone == [5, 5, 5]


def test_a_shared_mask_follows_its_seed():
    draw = torch.ops.lacuna.shared_keep
    a, b, c = (draw(torch.tensor(seed), [100, 100], 0.1, device=CPU) for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c)
    assert a.float().mean() == approx(0.9, abs=0.01)


def misaligned(context, device, job):
    """The weights that lie off a 16-byte border, as ZeRO holds them and as the model gets them."""
    from training.perf.memory import Worker
    from training.worker import loop
    from training.worker.trainer import Trainer

    with mock.patch.object(Worker, "stage", 2):  # which a lone GPU runs
        trainer = Trainer(job, context, device)
    weights, found = list(trainer.engine.model.parameters()), set()
    trainer.engine.model.get_submodule("encoder.0").register_forward_hook(
        lambda *_: found.add(sum(w.data_ptr() % 16 > 0 for w in weights))
    )
    loop.run(trainer)
    return sum(w.ds_tensor.data_ptr() % 16 > 0 for w in weights), found


def test_a_lone_replica_s_weights_are_aligned_and_follow_its_updates(new_run, pool):
    keys = {"model.hidden": 32, "model.heads": 2}
    sharded, usual = (new_run("bert", keys, steps=3, precision="bf16") for _ in range(2))
    [(held, used)] = sharded.train(pool(1), misaligned).results
    assert held > 5 and used == {0}
    assert sharded.column("loss") == approx(usual.train(pool(1)).column("loss"), abs=0.01)


def gathered_with_few_values(context, device):
    """Weights of one value a worker, gathered beside a large one: their values and their bytes."""
    from training.distributed import zero

    def all_gather(whole, own, group, async_op):
        return dist.all_gather_into_tensor(whole, own, group, async_op)

    sizes = [1, 1000, 1]
    weights = [SimpleNamespace(ds_numel=2 * size, ds_shape=[2 * size]) for size in sizes]
    parts = [torch.full([size], float(context.rank)) for size in sizes]
    with mock.patch("deepspeed.comm.allgather_fn", all_gather):
        zero._Gather(weights, parts, dist.group.WORLD).wait()
    return [(each.data.tolist(), each.data.untyped_storage().nbytes()) for each in weights[::2]]


def test_a_small_weight_keeps_nothing_that_was_gathered_with_it(pool):
    assert pool(2).call(gathered_with_few_values) == 2 * [2 * [([0, 1], 8)]]


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA A10G", None),
    ],
)
def test_a_gpu_s_peak_is_its_maker_s(name, teraflops):
    known = known_gpu(name)
    assert (known and known.flops / 1e12) == teraflops


@pytest.mark.parametrize(
    ("recipe", "keys", "span", "attended"),
    [
        ("gpt2-small", [], 1024, 1024),
        ("llama-1b", [], 700, 700),
        ("llama-1b", ["model.family=mistral", "model.window=500"], 700, 500),
    ],
)
def test_mfu_counts_by_palm_s_formula_within_documents_and_windows(recipe, keys, span, attended):
    worker = jobs.worker(load(recipe, keys), "cuda", "bf16", 8)
    arch = worker.arch
    expected = 6 * arch.parameters + 12 * arch.decoder_layers * arch.hidden * attended
    assert timing.model_flops(worker, span) == approx(expected, rel=0.01)


def spans_of(context, device, job):
    """The span that a step's utilisation is counted with, and the keys of each token's document."""
    from training.worker.trainer import Trainer

    trainer = Trainer(job, context, device)
    trainer.engine.publish()
    trainer.step(1, batch := trainer.local_batch(1))
    with mock.patch.object(timing, "model_flops", return_value=1) as counted:
        trainer.utilisation(1, 1)
    numbers = torch.cat([inputs["documents"] for inputs in batch.micro_batches])
    return counted.call_args.args[1], (numbers[:, :, None] == numbers[:, None]).sum(2).tolist()


def test_a_step_s_utilisation_follows_its_documents(new_run, pool, commands):
    texts = commands.file([{"text": "the class " * (1 + n % 9)} for n in range(40)])
    keys = {"data.input": texts, "data.mask_documents": True}
    (span, first), (_, second) = pool(2).call(spans_of, new_run("llama", keys, batch_size=6).job)
    assert span == approx(torch.tensor(first + second).double().mean()) and span < 25


@pytest.mark.parametrize(
    ("has_gpu", "has_bf16", "device", "dtype"),
    [
        (True, True, "cuda", torch.bfloat16),
        (True, False, "cuda", torch.float32),
        (False, True, "cpu", torch.float32),
    ],
)
def test_models_are_used_in_bf16_only_on_a_gpu(monkeypatch, has_gpu, has_bf16, device, dtype):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr("training.kernels.machine.has_bf16", lambda _: has_bf16)
    assert placement() == (torch.device(device), dtype)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as `cluster.device=cpu` does, after imports
    assert placement() == (CPU, torch.float32)


def test_in_bf16_a_regression_tells_near_numbers_apart():
    arch = Architecture(**ENCODER, head=Head(task="classify", labels=("year",), kind="regression"))
    weights = rough_weights(arch) | {"task_bias": np.float32([2019])}
    model, states = with_weights(arch, weights), torch.randn(50, arch.hidden).bfloat16()
    ours, _ = on(CPU, torch.bfloat16, lambda: placed(model).task_logits(states))
    expected = states.double().numpy() @ weights["task_weight"].T + 2019
    assert ours.numpy() == approx(expected, abs=1e-3)


@pytest.mark.parametrize("pooling", ["mean", "mean_sqrt_len_tokens", "weightedmean"])
def test_a_student_in_bf16_projects_what_it_has_pooled(pooling):
    arch = Architecture(**ENCODER, head=Head(task=EMBED, kind=pooling), projection=24)
    task, ids = Embedding(arch, None, 8), torch.arange(16).view(2, 8)
    inputs = {"ids": ids, "mask": ids < 13}
    models = (with_weights(arch, rough_weights(arch), t) for t in (torch.bfloat16, torch.float32))
    ours, expected = (task.outputs(model, task.states(model, inputs)) for model in models)
    assert (ours - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("family", ["qwen3", "bert", "t5"])
def test_in_bf16_a_model_gives_fp32_logits_and_what_it_does_in_fp32(commands, corpus, family):
    assert_is_as_in_fp32(commands, corpus, family, CPU)


def test_a_model_that_the_gpu_cannot_hold_is_sent_to_the_cpu():
    with pytest.raises(RunError, match="CUDA_VISIBLE_DEVICES="), inference():
        raise torch.OutOfMemoryError("CUDA out of memory.")
