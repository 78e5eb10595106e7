"""What the kernels do only on a GPU, checked on a CPU."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention as versions
from torch.testing import assert_close

from benchmarks import cases
from pipeline.resolve.defaults import load
from training.kernels import flash, machine, vocabulary
from training.kernels.norms import rms_norm
from training.model.aids import Aids
from training.model.architecture import Architecture
from training.model.stack import Transformer
from training.tasks.base import tensors
from training.tasks.pretrain import _documents_in, documents_from

SHAPE = {"vocab_size": 50, "hidden": 32, "heads": 4, "ffn": 48, "positions": 16, "dropout": 0}
ARCH = Architecture(**SHAPE, decoder_layers=2, pre_norm=True, rope_base=100)
IDS = torch.arange(24).view(2, 12)


class AsOnGpu(torch.Tensor):
    """Takes the GPU's branches, whose products may give another type than they take."""

    is_cpu = False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if dtype := kwargs.pop("out_dtype", None):
            args = [each.to(dtype) for each in args]
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_loss_adds_up_the_table_s_gradient_in_fp32(monkeypatch, dtype):
    monkeypatch.setitem(vocabulary.CHUNK_LOGITS, "cpu", 2 * 50)
    torch.manual_seed(0)
    inputs, targets = [torch.randn(n, 8).to(dtype) for n in (600, 50)], torch.randint(50, (600,))
    exact = [each.double().requires_grad_() for each in inputs]
    expected = F.cross_entropy(F.linear(*exact), targets, reduction="sum")
    own = [each.as_subclass(AsOnGpu).requires_grad_() for each in inputs]
    loss = vocabulary.cross_entropy(vocabulary.Logits(*own, None), targets)
    with torch.no_grad():
        assert vocabulary.cross_entropy(vocabulary.Logits(*own, None), targets) == loss
    found = torch.autograd.grad(loss * 0.3, own)
    for ours, theirs in zip(found, torch.autograd.grad(expected * 0.3, exact), strict=True):
        assert (ours - theirs).norm() < 0.007 * theirs.norm()


@pytest.mark.parametrize("is_sampled", [False, True])
def test_only_what_varies_is_dynamic_in_the_loss(is_sampled):
    shapes = []

    def keep(graph, inputs):
        values = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
        logits = next(each for each in values if torch.is_tensor(each) and each.dim() == 2)
        shapes.append([isinstance(size, int) for size in logits.shape])
        return graph

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=keep):
        for rows, pieces in (7, 128), (20, 256 if is_sampled else 128):
            logits = vocabulary.Logits(*(torch.ones(n, 8).half() for n in (rows, pieces)), None)
            vocabulary.cross_entropy(logits, IDS.flatten()[:rows], True, is_sampled)
    torch.compiler.reset()
    assert shapes == [[False, not is_sampled]]


def test_the_forms_for_the_gpu_s_compiler_give_the_same_values(monkeypatch):
    torch.manual_seed(0)
    model = Transformer(ARCH)
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    positions, grad = torch.randint(16, (2, 12)), torch.randn(2, 12, 32)

    def passes():
        states = model.decode(IDS, positions=positions)
        return [
            states,
            *(g.to_dense() for g in torch.autograd.grad(states, model.parameters(), grad)),
        ]

    expected = passes()
    monkeypatch.setattr(machine, "compiles_for_gpu", lambda _: True)
    assert_close(passes(), expected, atol=1e-4, rtol=1e-4)


def test_flash_attention_is_told_of_the_longest_document_and_of_no_empty_one():
    is_first = np.isin(np.arange(24), [3, 10, 14, 19]).reshape(2, 12)
    documents = _documents_in(tensors(documents_from(is_first, None), torch.device("cpu")))
    q = torch.zeros(2, 4, 12, 8)
    with mock.patch.object(torch.ops.aten, "_flash_attention_forward") as kernel:
        kernel.return_value = [torch.zeros(24, 4, 8)]
        flash.attention(q, q, q, None, True, 0, None, documents)
    starts, _, *longest = kernel.call_args.args[3:7]
    assert (starts.tolist(), longest) == ([0, 3, 10, 12, 14, 19, 24], [7, 7])


@pytest.fixture
def version_3(monkeypatch):
    """A Hopper GPU with that package. Its mock is called whenever PyTorch would load it."""
    loader = mock.Mock()
    monkeypatch.setitem(versions._registry._FLASH_ATTENTION_IMPLS, "FA3", loader)
    monkeypatch.setattr(versions._registry, "_FLASH_ATTENTION_ACTIVE", None)
    monkeypatch.setattr(flash, "IS_AVAILABLE", True)
    monkeypatch.setattr(flash, "find_spec", lambda _: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    flash._has_version_3.cache_clear()
    yield loader
    flash._has_version_3.cache_clear()


def version_in(model, dropout):
    return model(lambda *_: versions.current_flash_attention_impl(), None, Aids(dropout, None))


def test_flash_attention_3_runs_whenever_there_is_no_dropout(version_3):
    model = Transformer(ARCH)
    assert [version_in(model, p) for p in (0.1, 0, 0, 0.1)] == [None, "FA3", "FA3", None]
    assert version_in(model.eval(), 0.1) == "FA3"


def test_a_flash_attention_3_that_does_not_load_is_left_out(version_3):
    version_3.side_effect = ImportError("undefined symbol")
    with pytest.warns(UserWarning, match="version 2 runs: undefined symbol"):
        assert version_in(Transformer(ARCH), 0) is None


def test_normed_queries_keep_their_type_under_a_gpu_s_autocast():
    with torch._subclasses.FakeTensorMode():
        q = torch.empty(2, 8, dtype=torch.bfloat16, device="cuda")
        weight = torch.empty(8, device="cuda")
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would refuse without a GPU
        try:
            assert rms_norm(q, weight, 1e-6).dtype == torch.bfloat16
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_of_all_evaluations_only_a_gpu_s_validation_is_compiled(device):
    model = Transformer(ARCH, compiled=True).to(device).eval()
    with model.validating():
        assert model.compiles == (device != "cpu")
    assert not model.compiles


def test_gpt2_is_timed_without_dropout_as_its_published_speeds_are():
    recipe, *keys = cases._GPU_CASES["gpt2-small"]
    assert load(recipe, keys).model.dropout == 0
