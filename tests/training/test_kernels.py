"""Each fused operation beside plain PyTorch, forward and backward."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch.testing import assert_close

from tests.training.reference import flash_as_documented
from training.kernels import attention, dropout, flash, linear, long_causal, vocabulary
from training.kernels.vocabulary import Logits


@pytest.fixture(autouse=True, params=[False, True], ids=["mkl", "onednn"])
def products(request, monkeypatch):
    monkeypatch.setattr(linear, "USE_ONEDNN", request.param)
    torch.manual_seed(0)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same(ours, plain, inputs, tolerance=1e-4):
    assert_close(ours, plain, atol=tolerance, rtol=tolerance)
    weight = torch.randn_like(ours)
    grads = (torch.autograd.grad(result, inputs, weight) for result in (ours, plain))
    assert_close(*grads, atol=tolerance, rtol=tolerance)


def test_linear():
    inputs = leaves((3, 5, 7), (11, 7), (11,))
    assert_same(linear.linear(*inputs), F.linear(*inputs), inputs)


@pytest.mark.parametrize("rows", [0, 1, 23])
@pytest.mark.parametrize("scale", [1, 100])  # at 100, probabilities underflow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_cross_entropy(monkeypatch, rows, scale, dtype, tolerance):
    monkeypatch.setitem(vocabulary.CHUNK_LOGITS, "cpu", 5 * 50)
    hidden, weight, bias = inputs = leaves((rows, 8), (50, 8), (50,), dtype=dtype)
    targets = torch.randint(50, (rows,))
    logits = F.linear(hidden, weight, bias * scale).float()
    plain = F.cross_entropy(logits, targets, reduction="sum") / scale
    with torch.no_grad():
        quiet = (
            vocabulary.cross_entropy(vocabulary.Logits(hidden, weight, bias * scale), targets)
            / scale
        )
    assert_close(quiet, plain, atol=tolerance, rtol=tolerance)
    ours = (
        vocabulary.cross_entropy(vocabulary.Logits(hidden, weight, bias * scale), targets) / scale
    )
    assert_same(ours, plain, inputs, tolerance)


@pytest.mark.parametrize(("rows", "known"), [(0, 0), (23, 0), (23, 7), (23, 23)])
@pytest.mark.parametrize("grain", [1, 16])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.2)])
def test_soft_and_hard_targets(monkeypatch, rows, known, grain, dtype, tolerance):
    monkeypatch.setitem(vocabulary.CHUNK_LOGITS, "cpu", 10 * 50)
    monkeypatch.setitem(vocabulary.VOCABULARY_GRAIN, "cpu", grain)
    monkeypatch.setattr(vocabulary, "_CACHED_LOGITS", 100)
    student = Logits(*leaves((rows, 8), (50, 8), (50,), dtype=dtype))
    teacher = Logits(torch.randn(rows, 4, dtype=dtype), torch.randn(50, 4, dtype=dtype), None)
    targets, scales = torch.randint(50, (known,)), torch.tensor([0.3, 0.1])
    ours, theirs = F.linear(*student[:3]).float(), F.linear(*teacher[:3]).float()
    soft = 9 * F.kl_div((ours / 3).log_softmax(1), (theirs / 3).softmax(1), reduction="sum")
    plain = torch.stack([soft, F.cross_entropy(ours[:known], targets, reduction="sum")])
    fused = vocabulary.distillation(student, teacher, targets, 3, scales)
    assert_close(fused, plain, atol=tolerance, rtol=tolerance)
    assert_same(fused @ scales, plain @ scales, student[:3], tolerance)
    hard = vocabulary.cross_entropy(student._replace(hidden=student.hidden[:known]), targets)
    assert_same(
        hard,
        F.cross_entropy(F.linear(*student[:3]).float()[:known], targets, reduction="sum"),
        student[:3],
        tolerance,
    )


def test_a_sure_target_keeps_its_gradient_in_bf16():
    hidden = torch.tensor([[8.0, 0]], dtype=torch.bfloat16, requires_grad=True)
    loss = vocabulary.cross_entropy(
        vocabulary.Logits(hidden, torch.eye(2).bfloat16(), None), torch.tensor([0])
    )
    loss.backward()
    rest = 0.00033535  # 1 / (1 + e^8), where 1 - rest is 1 in bf16
    assert [loss.item(), *hidden.grad[0].tolist()] == approx([rest, -rest, rest], rel=0.01)


def test_the_soft_loss_on_paper():
    student, teacher = (
        Logits(torch.tensor([row]), torch.eye(2), None) for row in ([0.0, 0], [2.0, 0])
    )
    soft, _ = vocabulary.distillation(student, teacher, torch.zeros(0).long(), 2, torch.ones(2))
    assert soft.item() == approx(0.4438, abs=1e-4)


@pytest.mark.parametrize("taught", [False, True])
def test_the_loss_never_holds_all_logits(monkeypatch, taught):
    monkeypatch.setitem(vocabulary.CHUNK_LOGITS, "cpu", 10 * 500)
    logits, targets = Logits(*leaves((90, 4), (500, 4)), None), torch.zeros(90).long()
    with torch.profiler.profile(record_shapes=True) as profile:
        if taught:
            vocabulary.distillation(logits, logits, targets, 2, torch.ones(2)).sum().backward()
        else:
            vocabulary.cross_entropy(logits, targets).backward()
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert max(shape[0] for shape in shapes if shape[1:] == [500] and shape[0] != 4) == 10 // (
        1 + taught
    )


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_drops_its_share_and_keeps_the_mean(p):
    x, residual = leaves((1000, 301), (1000, 301))
    torch.manual_seed(1)
    dropped = dropout.dropout(x, p)
    kept = dropped != 0
    assert kept.float().mean().item() == approx(1 - p, abs=0.003)
    assert_same(dropped, x * kept / (1 - p), [x])
    assert not torch.equal(dropout.dropout(x, p) != 0, kept)
    torch.manual_seed(1)
    assert_same(dropout.dropout_add(x, residual, p), residual + x * kept / (1 - p), [x, residual])


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 4)])
def test_attention_with_dropout(monkeypatch, causal, window):
    monkeypatch.setattr(attention, "_QUERY_CHUNK", 4)
    q, k, v = inputs = leaves(*[(2, 3, 10, 8)] * 3)
    mask = None if causal else (torch.arange(10) < torch.tensor([[10], [6]]))[:, None, None]
    keys = torch.arange(10) % 3 != 1 if not window else torch.ones(10)

    def keep_mask(scores, p, *_, **__):
        return keys[: scores.shape[-1]].float().expand_as(scores), 1 / (1 - p)

    with mock.patch.object(attention, "keep_mask", keep_mask):
        ours = attention.attention(q, k, v, mask, causal, 0.25, window)
    if causal:
        behind = torch.arange(10)[:, None] - torch.arange(10)
        mask = (behind >= 0) & (behind < (window or 10))
    assert_same(ours, F.scaled_dot_product_attention(q, k, v * keys[:, None] / 0.75, mask), inputs)


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 4)])
def test_attention_in_bf16(monkeypatch, causal, window):
    monkeypatch.setattr(attention, "_QUERY_CHUNK", 4)
    inputs = leaves(*[(2, 3, 10, 8)] * 3, dtype=torch.bfloat16)
    mask = None if causal else (torch.arange(10) < torch.tensor([[10], [6]]))[:, None, None]
    with mock.patch.object(F, "scaled_dot_product_attention", side_effect=AssertionError):
        ours = attention.attention(*inputs, mask, causal, 0, window)
    if causal:
        behind = torch.arange(10)[:, None] - torch.arange(10)
        mask = (behind >= 0) & (behind < (window or 10))
    plain = F.scaled_dot_product_attention(*(part.float() for part in inputs), mask)
    assert_same(ours.float(), plain, inputs, 0.04)


@pytest.mark.parametrize("key_heads", [2, 6])
def test_long_causal_rows_in_bf16(monkeypatch, key_heads):
    monkeypatch.setattr(long_causal, "_CHUNK", 4)
    monkeypatch.setattr(attention, "holds_scores", lambda *_: False)
    inputs = leaves(*[(2, n, 10, 8) for n in (6, key_heads, key_heads)], dtype=torch.bfloat16)
    with mock.patch.object(attention, "_fused", side_effect=AssertionError):
        ours = attention.attention(*inputs, None, True, 0)
    floats = (part.float() for part in inputs)
    plain = F.scaled_dot_product_attention(*floats, is_causal=True, enable_gqa=True)
    assert_same(ours.float(), plain, inputs, 0.04)


def test_the_flash_kernel_is_asked_for_what_a_mask_would_give(monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_as_documented)
    q, k, v = torch.randn(3, 3, 2, 9, 8)
    mask = (torch.arange(9) < torch.tensor([9, 1, 5])[:, None])[:, None, None]
    expected = F.scaled_dot_product_attention(q[:, :, :6], k, v, mask)
    torch.testing.assert_close(flash.attention(q[:, :, :6], k, v, mask, False, 0), expected)


@pytest.mark.parametrize("kernel", ["fused", "plain", "flash"])
@pytest.mark.parametrize(
    ("causal", "window", "has_padding", "has_documents"),
    [
        (True, 4, False, False),
        (True, None, False, True),
        (True, 4, False, True),
        (False, 3, False, False),
        (False, 3, True, False),
        (False, None, True, True),
        (False, 3, True, True),
    ],
)
def test_windows_and_documents_limit_grouped_queries_as_a_mask_would(
    monkeypatch, kernel, causal, window, has_padding, has_documents
):
    monkeypatch.setattr(attention, "_QUERY_CHUNK", 4)
    monkeypatch.setattr(attention, "holds_scores", lambda *_: kernel == "plain")
    monkeypatch.setattr(flash, "takes", lambda _: kernel == "flash")
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_as_documented)
    q, k, v = leaves((2, 4, 11, 8), (2, 2, 11, 8), (2, 2, 11, 8))
    is_text = torch.arange(11) < torch.tensor([[11], [5 if has_padding else 11]])
    starts = torch.tensor([0, 1, 7, 11, 13, 16, 22, 22])
    numbers = torch.searchsorted(starts, torch.arange(22), right=True).view(2, 11)
    behind = torch.arange(11)[:, None] - torch.arange(11)
    visible = (behind.abs() < (window or 11)) & ((behind >= 0) | (not causal)) & is_text[:, None]
    if has_documents:
        visible &= numbers[:, :, None] == numbers[:, None]
    expected = F.scaled_dot_product_attention(q, k, v, visible[:, None], enable_gqa=True)

    mask = is_text[:, None, None] if has_padding else None
    documents = flash.Documents(numbers, starts, torch.empty(6)) if has_documents else None
    ours = attention.attention(q, k, v, mask, causal, 0, window, documents=documents)
    assert ours.isfinite().all()
    assert_same(ours.transpose(1, 2)[is_text], expected.transpose(1, 2)[is_text], [q, k, v], 1e-5)


def test_a_bias_may_have_a_stride():
    x, weight, wide = leaves((64, 256), (2, 256), (2, 5))
    bias = wide[:, 0]
    assert_close(linear._onednn_product(x, weight, bias), x @ weight.T + bias, atol=1e-4, rtol=0)
