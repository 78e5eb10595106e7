"""The GPU path. `scripts/gpu` runs these, and those likeliest to fail come first.

Without a GPU they are skipped, unless LACUNA_REHEARSE_GPU=1 has them rehearsed on the CPU.
"""

import os
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from tests.support import ROOT, small_recipe
from tests.training.commands import column, examples
from tests.training.placed import WIDE, assert_is_as_in_fp32
from tests.training.reference import plain_loop
from training.families import FAMILIES
from training.kernels import dropout, flash, fp8, vocabulary
from training.kernels.attention import attention
from training.model.context import Context
from training.parallel import tokens
from training.parallel.tensor import ALONE, TensorGroup
from training.parallel.tokens import TokenGroup

HAS_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(
    not (HAS_GPU or os.environ.get("LACUNA_REHEARSE_GPU")), reason="needs a GPU"
)
FP16 = pytest.param("fp16", 2e-3, marks=pytest.mark.skipif(not HAS_GPU, reason="fp16 needs a GPU"))
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
needs_fp8 = pytest.mark.skipif(
    HAS_GPU and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)


@pytest.fixture
def gpu(pool):
    return pool(1, on_gpus=HAS_GPU)


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.cpu().float() - theirs).norm() < tolerance * theirs.float().norm()


def prepared(function):
    """Compiled on a GPU. A rehearsal goes only as far as the graph."""
    return torch.compile(function, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp8", marks=needs_fp8)])
def test_compiled_llama_with_documents_follows_fp32(new_run, gpu, pool, precision):
    """With the held-out loss at the end, and a recomputed layer."""
    settings = WIDE | {"data.mask_documents": True, "data.seq_len": 64}
    exact = new_run("llama", settings, steps=4).train(pool(1))
    keys = {"compile": HAS_GPU, "activation_checkpointing": True, "recomputed_layers": 1, "zero": 3}
    run = new_run("llama", settings, precision=precision, steps=4, **keys).train(gpu)
    assert run.column("loss") == approx(exact.column("loss"), abs=0.05)
    assert run.column("grad_norm") == approx(exact.column("grad_norm"), rel=0.2)
    assert run.column("valid_loss")[-1] == approx(exact.column("valid_loss")[-1], abs=0.05)


@pytest.fixture
def twins(monkeypatch):
    """Lets one device be each of two workers in turn, whose peer has the same tokens."""

    def move(x, how, size, rank):
        if how == "gather":
            return torch.cat([x] * size)
        return x.chunk(size)[int(rank)].clone() if how == "scatter" else x.clone()

    monkeypatch.setattr(tokens, "_move", move)
    return [TokenGroup(rank, 2, str(rank)) for rank in range(2)]


def both_passes(function, x, weights, context, device=DEVICE, dtype=torch.bfloat16):
    """A sublayer's output, and the gradients of its input and weights. A wait for a GPU raises."""
    x, *own = (each.to(device, dtype).detach().requires_grad_() for each in (x, *weights.values()))

    def passes():
        output, _ = function(x, dict(zip(weights, own, strict=True)), context)
        return output.detach(), *torch.autograd.grad(output, [x, *own], x.detach().sin())

    passes()  # compiling may wait
    with never_waiting():
        return passes()


@contextmanager
def never_waiting():
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("default")


def sublayer_of_a_mixture(number):
    """Compiled, with random weights, an input and a context."""
    torch.manual_seed(0)
    shape = WIDE | {"model.heads": 4, "model.kv_heads": 1, "model.ffn": 32}
    arch = small_recipe("qwen3_moe", shape).architecture()
    sublayer = arch.layer("decoder", 0).sublayers[number]
    weights = {k: w.mean + torch.randn(w.shape) / 8 for k, w in sublayer.weights(arch).items()}
    context = Context(arch, arch.layer("decoder", 0), causal=True)
    return sublayer.__call__, torch.randn(2, 48, arch.hidden), weights, context


def test_spread_experts_add_up_to_the_whole_without_a_wait(twins):
    mixture, x, weights, context = sublayer_of_a_mixture(1)
    whole = both_passes(mixture, x, weights, context)
    found = []
    for group in twins:
        own = {k: w.chunk(2)[group.rank] if w.dim() == 3 else w for k, w in weights.items()}
        spread = context._replace(experts=group, recomputes_experts=True)
        found.append(both_passes(prepared(mixture), x, own, spread))
    # An expert has had both workers' tokens.
    joined = [
        torch.cat(two) / 2 if two[0].shape != w.shape else sum(two)
        for *two, w in zip(*found, whole, strict=True)
    ]
    assert_near(joined, [each.cpu().float() for each in whole], 0.03)


@pytest.mark.parametrize("has_documents", [False, True])
def test_attention_over_a_split_row_is_that_of_a_cpu(twins, has_documents):
    attend, x, weights, context = sublayer_of_a_mixture(0)
    starts = torch.tensor([0, 7, 60, 96, 192], dtype=torch.int32)
    numbers = torch.searchsorted(starts, torch.arange(192).int(), right=True).view(2, 96)

    def on(device):
        parts = (each.to(device) for each in (numbers, starts, torch.empty(96)))
        documents = flash.Documents(*parts) if has_documents else None
        return context._replace(row=twins[1], documents=documents)

    expected = both_passes(attend, x, weights, on("cpu"), "cpu", torch.float32)
    assert_near(both_passes(prepared(attend), x, weights, on(DEVICE)), expected, 0.03)


def moved_by_a_group_of_one(context, device):
    def move(x):
        for how in ("gather", "exchange", "scatter"):
            x = tokens._Move.apply(2 * x, how, 1, name)
        return x

    name, x = torch.distributed.new_group().group_name, torch.ones(4, 3, device=device)
    output = prepared(move)(x.requires_grad_())
    return [each.unique().tolist() for each in (output, *torch.autograd.grad(output.sum(), x))]


def test_the_collectives_of_rows_and_experts_compile_and_run(gpu):
    assert gpu.call(moved_by_a_group_of_one) == [[[8], [8]]]


@needs_fp8
@pytest.mark.parametrize("compiled", [False, True])
def test_fp8_s_three_products_are_those_of_a_cpu(compiled):
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(shape).bfloat16() for shape in ((77, 256), (384, 256), (77, 384)))

    def passes(function, device):
        own = [each.detach().to(device).requires_grad_() for each in inputs]
        output = function(*own)
        return output, *torch.autograd.grad(output, own, grad.to(device))

    ours = passes(prepared(fp8.linear) if compiled else fp8.linear, DEVICE)
    assert_near(ours, passes(fp8.linear, "cpu"), 0.01)


@needs_fp8
def test_compiled_fp8_kernels_agree_on_every_token_s_scale():
    """A fused kernel does not round the activation to bf16, so some rows lie near a border."""

    def layer(x, weight):
        return fp8.linear(F.silu(x) * x, weight).tanh()

    torch.manual_seed(0)
    x, weight = torch.randn(4096, 64).bfloat16(), torch.randn(64, 64).bfloat16() / 50
    ours = torch.compile(layer, fullgraph=True)(x.to(DEVICE), weight.to(DEVICE)).cpu()
    expected = layer(x, weight)
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.2


@pytest.mark.parametrize("compiled", sorted({False, HAS_GPU}))
def test_the_loss_in_several_chunks_is_pytorch_s(monkeypatch, compiled):
    monkeypatch.setitem(vocabulary.CHUNK_LOGITS, DEVICE.type, 1 << 17)
    torch.manual_seed(0)
    inputs, targets = [torch.randn(n, 64).bfloat16() / 2 for n in (300, 1001)], torch.arange(300)
    exact = [each.float().requires_grad_() for each in inputs]
    own = [each.to(DEVICE).requires_grad_() for each in inputs]
    expected = F.cross_entropy(F.linear(*exact), targets, reduction="sum")
    loss = vocabulary.cross_entropy(vocabulary.Logits(*own, None), targets.to(DEVICE), compiled)
    found = loss, *torch.autograd.grad(loss, own)
    assert_near(found, (expected, *torch.autograd.grad(expected, exact)), 0.02)


@pytest.mark.parametrize("family", ["qwen3", "modernbert", "bert", "bart", "t5", "xlnet"])
def test_models_are_used_in_bf16_with_fused_attention(commands, corpus, family):
    for use, operators in assert_is_as_in_fp32(commands, corpus, family, DEVICE).items():
        if HAS_GPU and not (family == "t5" and use == "text"):  # which `transformers` computes
            assert any("flash" in name or "efficient" in name for name in operators.names), use


@pytest.mark.skipif(not HAS_GPU, reason="a CPU draws the whole model's masks")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_split_model_s_workers_drop_alike_only_what_they_share(compiled):
    def dropped(x, group):
        heads = attention(x, x, x, None, True, 0.5, group=group)
        return dropout.dropout_add(x, x, 0.5), heads, dropout.dropout(x, 0.5, group)

    x, found = torch.randn(2, 2, 64, 64, device="cuda").bfloat16(), []
    for group in TensorGroup(0, 2), TensorGroup(1, 2):
        dropout.seed_dropout(5, group)
        found.append((prepared(dropped) if compiled else dropped)(x, group))
    dropout.seed_dropout(5, ALONE)
    assert list(map(torch.equal, *found)) == [True, False, False]


@needs_fp8
@pytest.mark.parametrize(("family", "zero"), [("bert", 2), ("bart", 0)])
def test_fp8_follows_a_plain_loop_and_resumes(plain_run, gpu, family, zero):
    settings = {"zero": zero, "precision": "fp8", "steps": 4, "deterministic": True}
    whole, stopped = (plain_run(family, WIDE, compile=False, **settings) for _ in range(2))
    assert whole.train(gpu).column("loss") == approx(plain_loop(whole)[0], abs=0.05)
    stopped.changed(stop_at=2).train(gpu)
    assert stopped.train(gpu).column("loss") == whole.column("loss")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("bart", {}),
        ("bart", {"tensor": 2}),
        ("modernbert", {"context": 2}),
        ("qwen3_moe", {"context": 2, "expert": 2}),
    ],
)
def test_two_gpus_follow_a_plain_loop(plain_run, pool, family, parallel):
    run = plain_run(family, WIDE, precision="bf16", zero=3, steps=6).split(**parallel)
    losses = run.train(pool(2, on_gpus=True)).column("loss")
    assert losses == approx(plain_loop(run)[0], abs=0.05)


@pytest.mark.parametrize("family", ["llama", "modernbert"])
def test_documents_are_kept_apart_by_the_flash_kernel(new_run, gpu, pool, family):
    settings = WIDE | {"data.mask_documents": True, "data.seq_len": 64}
    exact = new_run(family, settings, steps=4).train(pool(1))
    run = new_run(family, settings, precision="bf16", steps=4).train(gpu)
    assert run.column("loss") == approx(exact.column("loss"), abs=0.05)
    [(operators, _)] = gpu.call(watched, run.job)
    assert not HAS_GPU or "aten::_flash_attention_forward" in operators
    assert not HAS_GPU or "aten::scaled_dot_product_attention" not in operators


@pytest.mark.skipif(not HAS_GPU, reason="the flash kernel needs a GPU")
@pytest.mark.parametrize("may_drop_out", [True, False], ids=["version 2", "version 3 if installed"])
def test_one_compiled_attention_serves_documents_of_any_length(may_drop_out):
    flash.choose_version(may_drop_out)
    torch.compiler.reset()

    def within(x, documents):
        return attention(x[0], x[1, :, :2], x[2, :, :2], None, True, 0, documents=documents)

    compiled = torch.compile(within, dynamic=False, fullgraph=True)
    for number, borders in enumerate([[0, 1, 130, 400], [0, 90, 100, 101, 250, 400]]):
        starts = torch.tensor(borders, dtype=torch.int32)
        numbers = torch.searchsorted(starts, torch.arange(400).int(), right=True)[None]
        on_cpu = flash.Documents(numbers, starts, torch.empty(int(starts.diff().max())))
        on_gpu = flash.Documents(*(each.cuda() for each in on_cpu))
        on_gpu.mark_sizes_dynamic()
        inputs, found = torch.randn(3, 1, 400, 4, 64).bfloat16().transpose(2, 3), []
        for run, x, documents in (
            (compiled, inputs.cuda(), on_gpu),
            (within, inputs.float(), on_cpu),
        ):
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                heads = run(x.requires_grad_(), documents)
            found.append([heads, *torch.autograd.grad(heads.float().square().sum(), x)])
        assert_near(*found, 0.02)
    flash.choose_version(True)


@pytest.mark.skipif(not HAS_GPU, reason="the flash kernel needs a GPU")
@pytest.mark.parametrize("window", [None, 50])
def test_flash_attention_with_padding_or_a_window_is_that_of_a_cpu(window):
    mask = None if window else (torch.arange(200) < torch.tensor([[200], [1], [77]]))[:, None, None]
    inputs, found = torch.randn(3, 3, 2, 200, 64).bfloat16(), []
    for x in (inputs.float(), inputs.cuda()):
        own = None if window else mask.to(x.device)
        heads = attention(*x.requires_grad_(), own, bool(window), 0, window)
        found.append([heads, *torch.autograd.grad(heads.float().square().sum(), x)])
    assert_near(found[1], found[0], 0.02)


def watched(context, device, job):
    """The operators of a fourth step, and the lines at which it waits for the GPU."""
    from training.checkpoint import state
    from training.worker.trainer import Trainer

    trainer = Trainer(job, context, device)
    state.restore(trainer.engine, job, context)
    for step in (1, 2, 3):  # DeepSpeed's timers and its prefetching start late
        trainer.step(step, trainer.local_batch(step))
    with torch.profiler.profile() as profile, warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("warn")
        trainer.step(4, trainer.local_batch(4))
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("default")
    lines = [f"{w.filename}:{w.lineno}" for w in waits if "synchroniz" in str(w.message)]
    return {event.name for event in profile.events()}, lines


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_a_step_uses_fused_kernels_and_waits_only_for_the_norm(new_run, gpu, family):
    run = new_run(family, WIDE, precision="bf16", micro_batch_size=4)
    [(operators, waits)] = gpu.call(watched, run.job)
    assert "aten::_fused_adamw_" in operators
    if not HAS_GPU:
        pytest.skip("a CPU has another attention kernel, and is never waited for")
    assert any("flash_attention" in name or "cudnn_attention" in name for name in operators)
    [wait] = waits
    assert wait.startswith(str(ROOT / "training/distributed/engine.py"))


@pytest.mark.parametrize(
    ("family", "train"),
    [
        ("bert", {"compile": True}),
        ("qwen3", {"compile": True, "zero": 0}),
        ("bart", {"optimizer": "muon"}),
        ("bart", {"optimizer": "muon", "offload": True}),
        *((family, {}) for family in FAMILIES),
    ],
)
def test_bf16(plain_run, gpu, family, train):
    run = plain_run(family, WIDE, precision="bf16", steps=4, **train).train(gpu)
    assert run.column("loss") == approx(plain_loop(run)[0], abs=0.05)


def test_distilling_and_fine_tuning_are_as_on_a_cpu(commands, corpus):
    model, file = commands.model("bert", rough=False), commands.file(examples("qa", 20))
    text = {"data.input": corpus, "data.max_documents": 30, "data.seq_len": 32, "train.steps": 3}
    on_cpu = commands.distill(model, text), commands.finetune("qa", model, file)
    commands.on_gpus = HAS_GPU
    half = {"train.precision": "bf16"}
    on_gpu = commands.distill(model, text | half), commands.finetune("qa", model, file, half)
    for ours, expected in zip(on_gpu, on_cpu, strict=True):
        assert column(ours, "loss") == approx(column(expected, "loss"), abs=0.1)


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2), FP16])
def test_it_follows_a_plain_loop_and_resumes(plain_run, gpu, zero, precision, tolerance):
    settings = {"zero": zero, "precision": precision, "steps": 6, "deterministic": True}
    run = plain_run("bart", **settings).train(gpu)
    assert run.column("loss") == approx(plain_loop(run)[0], abs=tolerance)
    whole, stopped = (plain_run("bart", {"model.dropout": 0.1}, **settings) for _ in range(2))
    stopped.changed(stop_at=3).train(gpu)
    assert stopped.train(gpu).column("loss") == whole.train(gpu).column("loss")
