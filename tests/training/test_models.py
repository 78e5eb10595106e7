"""Our models beside the `transformers` classes."""

import math
from functools import cached_property, partial

import numpy as np
import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from pipeline.diagnostics.plan import Hardware, plan
from pipeline.resolve.defaults import load
from tests.training.reference import (
    first_weights,
    our_model,
    rough_weights,
    their_loss,
    their_model,
)
from training.data.order import Rows
from training.export.importing import read_architecture, read_weights
from training.families import FAMILIES
from training.families.weight_mapping import to_ours
from training.optim.schedule import Change, Schedule
from training.settings import TrainSettings
from training.tasks.pretrain import LOSSES


class Subject:
    def __init__(self, run, weights_of=rough_weights):
        job, self.run, vocabulary = run.job, run, run.manifest.vocabulary
        self.weights = weights_of(job.arch)
        self.ours = our_model(job.arch, self.weights)
        self.task = LOSSES[job.objective.loss](job.objective, vocabulary, job.seq_len)
        self.rows = list(map(Rows(job.shards, run.manifest, job.objective, 0).train, range(5)))

    @cached_property
    def theirs(self):
        run = self.run
        return their_model(run.recipe.family, run.job.arch, run.manifest.vocabulary, self.weights)

    def their_loss(self, rows):
        job = self.run.job
        return their_loss(
            self.theirs, job.objective, self.run.manifest.vocabulary, rows, job.seq_len
        )

    def sums(self, rows, size=None):
        arrays, counts, _ = self.task.collate(rows, size or len(rows))
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return self.task.losses(self.ours, inputs), torch.tensor(counts)


VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    **{f"albert-{x}": ("albert", {"model.share": x}) for x in ("attention", "ffn", "none")},
    "gpt3-dense": ("gpt3", {"model.window": None}),
    "llama-scaled": (
        "llama",
        {"model.rope_factor": 8, "model.rope_positions": 32, "model.rope_base": 50}
        | {"model.kv_heads": 3, "model.tied": True},
    ),
    "qwen3-grouped": ("qwen3", {"model.heads": 4, "model.kv_heads": 2}),
    "qwen3_moe-one": ("qwen3_moe", {"model.active_experts": 1, "model.hidden": 24}),
    "modernbert-deep": ("modernbert", {"model.layers": 4}),
    "modernbert-one": ("modernbert", {"model.layers": 1}),
    "t5-original": ("t5", {"model.gated": False, "model.decoder_layers": 1}),
    "t5-untied": ("t5", {"model.tied": False}),
    "xlnet-odd": ("xlnet", {"data.seq_len": 31, "objective.segments": 3, "objective.memory": 15}),
}


@pytest.fixture(params=VARIANTS)
def subject(request, new_run):
    return Subject(new_run(*VARIANTS[request.param]))


def test_loss_and_gradients(subject):
    sums, counts = subject.sums(subject.rows)
    ours, theirs, arch = (sums / counts).sum(), subject.their_loss(subject.rows), subject.ours.arch
    assert_close(ours, theirs, atol=1e-4, rtol=0)
    (ours + theirs).backward()
    grads = {name: p.grad.numpy() for name, p in subject.theirs.named_parameters()}
    grads = subject.run.recipe.family.as_stored(grads)
    expected = dict.fromkeys(arch.shapes(), 0)
    for mapping in subject.run.recipe.family.exporter(arch).mappings(
        arch
    ):  # copies' gradients add up
        back = mapping._replace(scale=1 / mapping.scale)
        expected[mapping.ours] += to_ours(back, grads.__getitem__, arch.shapes()[mapping.ours])
    for name, parameter in subject.ours.named_parameters():
        assert_close(parameter.grad, torch.tensor(expected[name]), atol=1e-4, rtol=0)


def test_an_export_is_imported_whole(subject, tmp_path):
    subject.theirs.save_pretrained(tmp_path)
    family, arch = read_architecture(str(tmp_path))
    weights, lacking = read_weights(str(tmp_path), FAMILIES[family], arch)
    expected = subject.sums(subject.rows)
    subject.ours = our_model(arch, weights).eval()
    assert not lacking
    assert_close(subject.sums(subject.rows), expected)


def test_filler_rows_add_nothing(subject):
    assert_close(subject.sums(subject.rows, 9), subject.sums(subject.rows))
    nothing, counts = subject.sums([], 2)
    nothing.sum().backward()
    assert not nothing.any()
    assert not counts.any()
    assert not any(p.grad.any() for p in subject.ours.parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_first_loss_is_that_of_a_uniform_guess(new_run, family):
    subject = Subject(new_run(family, {"model.hidden": 96}), first_weights)
    sums, counts = subject.sums(subject.rows)
    assert (sums / counts)[0].item() == approx(math.log(600) + 0.0002 * 96, abs=0.3)
    assert subject.weights["tokens"].std() == approx(0.02, rel=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_gives_the_loss_of_fp32_under_the_same_dropout(new_run, family):
    subject = Subject(new_run(family, {"model.dropout": 0.2}))

    def sums():
        torch.manual_seed(0)
        found = subject.sums(subject.rows)[0].sum()
        found.backward()
        return found.item()

    exact = sums()
    with torch.autocast("cpu", torch.bfloat16):  # as at ZeRO 0
        assert sums() == approx(exact, rel=0.005)
    subject.ours.bfloat16()  # as at the other stages
    assert sums() == approx(exact, rel=0.005)


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("gpt3", 2),
        ("albert", 1),
        ("xlnet", 1),
        ("bart", 1),
        ("qwen3", 1),
        ("qwen3_moe", 1),
        ("modernbert", 2),
        ("t5", 1),
    ],
)
def test_a_block_compiles_to_one_graph(new_run, monkeypatch, family, layers):
    whole_graph = partial(torch.compile, backend="eager", fullgraph=True)  # a break then raises
    monkeypatch.setattr(torch, "compile", whole_graph)
    subject = Subject(new_run(family, {"model.dropout": 0.1, "model.layers": layers}))
    subject.ours = our_model(subject.ours.arch, subject.weights, compiled=True)
    torch.manual_seed(0)
    compiled = subject.sums(subject.rows)
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        assert_close(subject.sums(subject.rows), compiled)


def test_rows_of_10_and_100_targets_weigh_as_much(new_run):
    subject = Subject(new_run("gpt2", {"data.seq_len": 128, "model.max_positions": 128}))
    rows = [{"original": subject.rows[0]["original"][:length]} for length in (11, 101)]
    a, b = (subject.their_loss([row]).item() for row in rows)
    sums, counts = subject.sums(rows)
    assert (sums / counts).item() == approx((10 * a + 100 * b) / 110, abs=1e-5)


@pytest.mark.parametrize(
    "family", ["gpt1", "gpt2", "gpt3", "llama", "qwen3", "qwen3_moe", "bart", "t5"]
)
def test_logits_agree_and_do_not_see_later_tokens(new_run, family):
    subject = Subject(new_run(family))
    model = subject.ours
    source, ids = torch.randint(5, 600, (2, 2, 40), generator=torch.Generator().manual_seed(0))

    def logits(ids):
        encoded = model.encode(source, None) if has_encoder else None
        return model.token_logits(model.decode(ids, encoded))

    has_encoder = model.arch.encoder_layers
    theirs = subject.theirs(source, decoder_input_ids=ids) if has_encoder else subject.theirs(ids)
    assert_close(logits(ids), theirs.logits, atol=1e-4, rtol=0)
    changed = logits(ids.index_fill(1, torch.tensor(20), 4))
    rounding = 1e-5 if model.arch.experts else 0  # an expert's product gets another shape
    assert_close(changed[:, :20], logits(ids)[:, :20], atol=rounding, rtol=0)
    assert not torch.equal(changed[:, 21], logits(ids)[:, 21])


PUBLISHED = {
    "gpt1": 116_534_784,
    "gpt2-small": 124_439_808,
    "gpt2-medium": 354_823_168,
    "gpt2-large": 774_030_080,
    "gpt2-xl": 1_557_611_200,
    "gpt3-6.7b": 6_658_404_352 - 32 * 3 * 4096,  # banded, so without QKV biases
    "gpt3-175b": 174_604_259_328 - 96 * 3 * 12288,
    "llama-135m": 134_515_008,
    "llama-1b": 1_235_814_400,
    "llama-8b": 8_030_261_248,
    "llama-70b": 70_553_706_496,
    "qwen3-0.6b": 596_049_920,
    "qwen3-30b-a3b": 30_532_122_624,
    "modernbert-base": 149_655_232,
    "t5-base": 222_903_552,
    "bert-base": 110_106_428,
    "bert-large": 336_226_108,
    "roberta-base": 124_697_433,
    "roberta-large": 355_412_057,
    "albert-base": 11_813_810,
    "albert-xxlarge": 223_158_450,
    "xlnet-base": 116_750_336,
    "xlnet-large": 360_300_800,
    "bart-base": 139_420_416,
    "bart-large": 406_291_456,
    "distilbert": 66_985_530,
    "distilroberta": 82_170_201,
    "distilgpt2": 81_912_576,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_sizes(name):
    assert plan(load(name), Hardware("cpu"))["parameters"] == PUBLISHED[name]


def test_xlnets_second_target_sees_the_first_and_berts_does_not(new_run):
    """It also sees neither itself nor padding, and the first does not see the second."""

    def logits(subject, row):
        inputs = {k: torch.from_numpy(v) for k, v in subject.task.collate([row], 1).arrays.items()}
        inputs["ids"].view(-1)[len(row["original"]) :] = padding
        states = subject.task.states(subject.ours, inputs).flatten(0, 1)[inputs["positions"]]
        return subject.ours.token_logits(states)

    def changed(place):
        return np.where(np.arange(13) == place, 99, np.arange(10, 23))

    xlnet, padding = Subject(new_run("xlnet")), 1
    plain, first, second = (
        logits(xlnet, {"original": changed(p), "order": np.array([4, 5])}) for p in (None, 4, 5)
    )
    assert torch.equal(first[0], plain[0])
    assert not torch.allclose(first[1], plain[1], atol=1e-3)
    assert torch.equal(second, plain)
    padding = 77
    assert torch.equal(logits(xlnet, {"original": changed(None), "order": np.array([4, 5])}), plain)

    bert, masked = Subject(new_run("roberta")), {"chosen": np.array([4, 5])}
    rows = [{"original": changed(p), "input": changed(p)} | masked for p in (None, 4)]
    for row in rows:
        row["input"][row["chosen"]] = 4
    assert torch.equal(*(logits(bert, row) for row in rows))


def test_mass_is_berts_task_at_one_token_and_gpts_at_all(new_run):
    def batch(k):
        subject = Subject(new_run("mass", {"objective.k": k}))
        row = max(subject.rows, key=lambda row: len(row["original"]))
        arrays = subject.task.collate([row], 1).arrays
        shown = arrays["ids"][0, 1 : len(row["original"]) - 1]
        return row["original"][1:-1].tolist(), shown, arrays

    sentence, shown, arrays = batch(1)
    (place,) = np.flatnonzero(shown != sentence)
    assert (shown[place], arrays["targets"].tolist()) == (4, [sentence[place]])
    assert (arrays["decoder_ids"][0, 0], arrays["decoder_positions"][0, 0]) == (2, place)

    sentence, shown, arrays = batch(999)
    assert set(shown) == {4}
    assert arrays["targets"].tolist() == sentence
    assert arrays["decoder_ids"][0, : len(sentence)].tolist() == [2, *sentence[:-1]]
    assert arrays["decoder_positions"][0, : len(sentence)].tolist() == list(range(len(sentence)))


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.6 + 0.4 * np.sqrt(0.5), 0.6, 0.6 - 0.4 * np.sqrt(0.5)]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 1, 1, 0.6]),
    ],
)
def test_learning_rate(decay, expected):
    train = TrainSettings(
        steps=6, warmup_steps=2, lr=1, decay=decay, final_lr_share=0.2, decay_share=0.5
    )
    assert [Schedule().learning_rate(step, train) for step in range(1, 7)] == approx(expected)


def test_more_steps_take_wsd_back_to_its_steady_rate():
    train = TrainSettings(
        steps=8, warmup_steps=0, lr=1, decay="wsd", final_lr_share=0, decay_share=0.5
    )
    schedule = Schedule(4, (Change(4, "train.steps", 8),))
    assert [schedule.learning_rate(step, train) for step in range(1, 9)] == [1, 1, 1, 0.5] * 2
