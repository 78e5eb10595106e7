"""`train.precision=fp8`, with real FP8 rounding on the CPU, and a GPU's layouts on `meta`."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode

from pipeline.resolve.defaults import load
from pipeline.resolve.run import preview
from tests.training.commands import column
from tests.training.loops import run_traced
from tests.training.reference import plain_loop
from training.checkpoint import checkpoints
from training.kernels import fp8
from training.model.block import block
from training.model.context import Context
from training.model.stack import Transformer

WIDE = {"model.hidden": 32, "model.heads": 2, "model.layers": 1}


def passes(function, x, weight, bias, grad):
    """The output, and the gradients of the input, the weight and the bias."""
    inputs = [each.clone().requires_grad_() for each in (x, weight, bias)]
    output = function(*inputs)
    return [each.double() for each in (output, *torch.autograd.grad(output, inputs, grad))]


def error(ours, expected, axis=None):
    return ((ours - expected).norm(dim=axis) / expected.norm(dim=axis)).max()


@pytest.fixture
def operands():
    torch.manual_seed(0)
    return [torch.randn(shape).bfloat16() for shape in ((37, 64), (48, 64), (48,), (37, 48))]


def test_values_that_fp8_holds_are_multiplied_exactly(operands):
    whole = [each.round().clamp(-2, 2) for each in operands]
    exact = passes(F.linear, *(each.double() for each in whole))
    assert all(map(torch.equal, passes(fp8.linear, *whole), exact))


def test_each_token_keeps_three_bits_however_large_the_others_are(operands):
    x, weight, bias, grad = operands
    sizes = torch.logspace(-6, 6, len(x))[:, None].bfloat16()
    given = x * sizes, weight / 50, bias * 0, grad / sizes / 1e4
    ours, exact = passes(fp8.linear, *given), passes(F.linear, *(each.double() for each in given))
    for found, expected in zip(ours[:3], exact, strict=False):
        assert error(found, expected) > 0.02 and error(found, expected, 1) < 0.07


def test_how_the_batch_is_split_changes_no_rounding(operands):
    x, weight, bias, grad = operands
    whole = passes(fp8.linear, *operands)
    parts = [passes(fp8.linear, x[s], weight, bias, grad[s]) for s in (slice(5), slice(5, None))]
    outputs, of_x, of_weight, _ = zip(*parts, strict=True)
    assert torch.equal(torch.cat(outputs), whole[0]) and torch.equal(torch.cat(of_x), whole[1])
    assert error(sum(of_weight), whole[2]) < 2**-8  # which is bf16's rounding of each sum


@pytest.mark.parametrize("broken", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_stays_so_and_zeros_stay_zeros(operands, broken):
    x, weight, bias, grad = operands
    assert not any(each.any() for each in passes(fp8.linear, x * 0, weight, bias * 0, grad * 0))
    assert not passes(fp8.linear, x[:0], weight, bias, grad[:0])[2].any()
    grad[3, 5] = broken
    assert not passes(fp8.linear, x, weight, bias, grad)[2].isfinite().all()


def on_meta(recipe, *keys):
    arch = preview(load(recipe, ["model.layers=2", "tokenizer.vocab_size=1000", *keys]))[0]
    with torch.device("meta"):
        return Transformer(arch.architecture(), fp8=True).bfloat16()


@pytest.mark.parametrize("recipe", ["gpt2-small", "llama-1b", "bart-large", "bert-base"])
def test_all_products_of_the_layers_are_in_a_layout_that_a_gpu_takes(monkeypatch, recipe):
    """`meta` refuses the strides and the sizes that CUDA does."""
    model, ids = on_meta(recipe), torch.zeros(3, 7, dtype=torch.long, device="meta")

    def flops():
        with FlopCounterMode(display=False) as counter:
            states = model.encode(ids, None, None, ids) if model.arch.encoder_layers else None
            (model.decode(ids, states) if model.arch.decoder_layers else states).sum().backward()
        return Counter({str(op): n for op, n in counter.get_flop_counts()["Global"].items()})

    matrices = sum(w.size for w in model.arch.weights.values() if w.optimizer == "matrix")
    found = flops()
    assert (found["aten._scaled_mm"], found["aten.mm"]) == (6 * 32 * matrices, 0)
    model.eval()
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # it knows no `meta`
    assert not flops()["aten._scaled_mm"]


def test_a_compiled_block_is_one_graph_and_keeps_no_copy_of_a_weight():
    model = on_meta("llama-1b")
    weights, saved = model.get_submodule("decoder.0").weights, []
    context = Context(model.arch, model.arch.layer("decoder", 0), causal=True, fp8=True)
    x = torch.empty(1, 16, 2048, dtype=torch.bfloat16, device="meta", requires_grad=True)
    compiled = torch.compile(
        block, fullgraph=True, dynamic=False, backend="aot_eager_decomp_partition"
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(x, weights, context)
    own = {weight.untyped_storage() for weight in weights.values()}
    large = [each for each in saved if each.numel() >= 2048 * 512]
    assert large and all(each.untyped_storage() in own for each in large)


def distance(run, other):
    """The greatest relative error in the first gradient of a layer's matrix."""
    saved = [checkpoints.Checkpoint.open(each.job.checkpoints, 1) for each in (run, other)]
    pairs = (
        [torch.tensor(each.read(f"{name}/exp_avg", 0, weight.size)) for each in saved]
        for name, weight in run.job.arch.weights.items()
        if weight.optimizer == "matrix"
    )
    return max(error(*pair) for pair in pairs)


@pytest.mark.parametrize("family", ["bart", "xlnet"])
def test_every_layout_takes_the_same_step(plain_run, pool, family):
    def step(workers, parts=1, function=(), **train):
        run = plain_run(family, WIDE, steps=1, eval_examples=1, **{"precision": "fp8"} | train)
        return run.split(parts).train(pool(workers), *function)

    alone = step(1)
    assert "fp8" in alone.notes[0]
    exact, sharded = step(1, precision="fp32"), step(2, zero=3)
    assert distance(step(2, zero=0, micro_batch_size=1), alone) < 0.01
    assert distance(step(2, zero=3, activation_checkpointing=True), sharded) < 1e-6
    runs = [alone, sharded]
    if family == "bart":
        runs += [step(4, 2, zero=1), step(2, function=[run_traced], zero=3, compile=True)]
    errors = [distance(run, exact) for run in runs]
    assert min(errors) > 0.03 and max(errors) < 0.15


def test_it_resumes_exactly_and_at_another_precision(plain_run, pool):
    run = plain_run("gpt2", WIDE, precision="fp8", steps=6, checkpoint_every=1, lr=5e-3)
    for precision, stop in ("fp32", 1), ("fp8", 2), ("bf16", 3), ("fp8", None):
        run.changed(precision=precision, stop_at=stop).train(pool(2))
    losses = run.column("loss")
    assert losses == approx(plain_loop(run)[0], abs=0.02)
    for step in (6, 5):
        checkpoints.remove(run.job.checkpoints, step)
    assert run.train(pool(2)).column("loss") == losses


def test_a_student_learns_in_fp8_from_a_teacher_of_any_width(commands, text):
    teacher = commands.model("bert", rough=False)
    keys = text | {"model.hidden": 16, "model.heads": 2, "model.ffn": 32, "train.steps": 2}
    exact, ours = (
        commands.distill(teacher, keys | {"train.precision": each}) for each in ("fp32", "fp8")
    )
    assert column(ours, "loss") == approx(column(exact, "loss"), rel=0.02)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.hidden=120"], "model.hidden must be a multiple of 16, and it is 120"),
        (["model.head_size=8", "model.kv_heads=1"], "all heads' keys must be a multiple of 16"),
        (
            ["model.ffn=48", "cluster.workers=2", "cluster.tensor_parallel=2"],
            "model.ffn must be a multiple of 32 with cluster.tensor_parallel=2",
        ),
    ],
)
def test_widths_that_do_not_divide_are_refused(commands, corpus, keys, message):
    out = commands.path()
    keys = [*keys, "train.precision=fp8", f"data.input={corpus}", f"out={out}"]
    assert message in commands("run", "llama-tiny", *keys, status=2).stderr
    assert not out.exists()
