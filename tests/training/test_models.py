"""Our models beside the `transformers` classes."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from data_prep.noise.base import Vocabulary
from pipeline.recipe import load
from tests.training.reference import our_model, rough_weights, their_loss, their_model
from training.families import FAMILIES
from training.hub import export
from training.hub.names import to_theirs
from training.optim import learning_rate
from training.order import Rows
from training.settings import TrainSettings
from training.tasks.pretrain import pretraining_task


class Subject:
    def __init__(self, run):
        job, self.run, vocabulary = run.job, run, run.manifest.vocabulary
        weights = rough_weights(job.arch)
        self.ours = our_model(job.arch, weights)
        self.theirs = their_model(run.recipe.family, job.arch, vocabulary, weights)
        self.task = pretraining_task(job.arch, job.objective, vocabulary, job.seq_len)
        self.rows = list(map(Rows(job.shards, run.manifest, 0).train, range(5)))

    def sums(self, rows, size=None):
        arrays, counts, _ = self.task.collate(rows, size or len(rows))
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return self.task.losses(self.ours, inputs), torch.tensor(counts)


@pytest.fixture(params=FAMILIES)
def subject(request, new_run):
    return Subject(new_run(request.param))


def test_loss_and_gradients(subject):
    sums, counts = subject.sums(subject.rows)
    ours, job = (sums / counts).sum(), subject.run.job
    theirs = their_loss(subject.theirs, job.objective, subject.rows)
    assert_close(ours, theirs, atol=1e-4, rtol=0)
    (ours + theirs).backward()
    grads = {name: p.grad.numpy() for name, p in subject.ours.named_parameters()}
    for link in subject.run.recipe.family.links(job.arch):
        for name, grad in to_theirs(link, grads.__getitem__).items():
            assert_close(
                torch.tensor(grad), subject.theirs.get_parameter(name).grad, atol=1e-4, rtol=0
            )


def test_filler_rows_add_nothing(subject):
    assert_close(subject.sums(subject.rows, 9), subject.sums(subject.rows))
    nothing, counts = subject.sums([], 2)
    nothing.sum().backward()
    assert not nothing.any()
    assert not counts.any()
    assert not any(p.grad.any() for p in subject.ours.parameters())


def test_rows_of_10_and_100_targets_weigh_as_much(new_run):
    subject = Subject(new_run("gpt2", {"data.seq_len": 128, "model.max_positions": 128}))
    rows = [{"original": subject.rows[0]["original"][:length]} for length in (11, 101)]
    a, b = (their_loss(subject.theirs, subject.run.job.objective, [row]).item() for row in rows)
    sums, counts = subject.sums(rows)
    assert (sums / counts).item() == approx((10 * a + 100 * b) / 110, abs=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_logits_agree_and_do_not_see_later_tokens(new_run, family):
    subject = Subject(new_run(family))
    model = subject.ours
    source, ids = torch.randint(5, 600, (2, 2, 40), generator=torch.Generator().manual_seed(0))

    def logits(ids):
        encoded = model.encode(source, None) if family == "bart" else None
        return model.decode(ids, encoded) @ model.tokens.T

    theirs = (
        subject.theirs(source, decoder_input_ids=ids) if family == "bart" else subject.theirs(ids)
    )
    assert_close(logits(ids), theirs.logits, atol=1e-4, rtol=0)
    changed = logits(ids.index_fill(1, torch.tensor(20), 4))
    assert torch.equal(changed[:, :20], logits(ids)[:, :20])
    assert not torch.equal(changed[:, 21], logits(ids)[:, 21])


def test_a_large_model_is_exported_in_several_files(new_run, monkeypatch, tmp_path):
    monkeypatch.setattr(export, "FILE_BYTES", 50_000)
    subject = Subject(new_run("bart"))
    assert torch.equal(subject.theirs.lm_head.weight, subject.ours.tokens)
    arch = subject.run.job.arch
    export.write_weights(FAMILIES["bart"], arch, rough_weights(arch).__getitem__, str(tmp_path))
    assert len(list(tmp_path.glob("*.safetensors"))) > 2


@pytest.mark.parametrize(
    ("name", "count"), [("gpt2-small", 124_439_808), ("bart-base", 139_420_416)]
)
def test_published_sizes(name, count):
    recipe = load(name)
    assert (
        recipe.architecture(Vocabulary(recipe.tokenizer.vocab_size, (), 2, 0, 1)).parameters
        == count
    )


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.6 + 0.4 * np.sqrt(0.5), 0.6, 0.6 - 0.4 * np.sqrt(0.5)]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_learning_rate(decay, expected):
    train = TrainSettings(steps=6, warmup_steps=2, lr=1, decay=decay, final_lr_share=0.2)
    assert [learning_rate(step, train) for step in range(1, 7)] == approx(expected)
