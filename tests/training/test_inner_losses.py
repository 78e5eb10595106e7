"""The terms that compare a student's layers with its teacher's, beside `transformers` models."""

import math

import pytest
import torch
import transformers
from pytest import approx

from tests.training.commands import column, examples
from tests.training.without_deepspeed import one_pass
from training.families import FAMILIES

INNER = {"distill.hidden": 3, "distill.relations": 2, "distill.relation_heads": 5}


@pytest.fixture
def text(text):
    return text | INNER


def states_and_projections(model, ids):
    states = model(ids, output_hidden_states=True).hidden_states
    attention = model.base_model.encoder.layer[-1].attention.self
    parts = attention.query, attention.key, attention.value
    return [state[0] for state in states], [part(states[-2])[0] for part in parts]


def log_relations(vectors, heads):
    parts = vectors.chunk(heads, -1)
    return torch.stack([(x @ x.T / math.sqrt(x.shape[1])).log_softmax(-1) for x in parts])


def test_they_are_the_papers_terms(commands):
    """Each row is computed alone here, so padding must count for nothing."""
    file = commands.file(examples("classify", 12))
    still = {"train.steps": 1, "train.batch_size": 6, "data.seq_len": 32}
    model = commands.model("roberta", **{"model.layers": 4})
    taught = one_pass(commands.finetune, "classify", model, file, still).result["model"]
    ours = one_pass(commands.distill, taught, still | INNER | {"data.train": file})
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    student, teacher = load(ours.result["model"]), load(taught)

    hidden, relations = [], []
    for row in ours.rows:
        ids = torch.tensor(row["original"].astype(int))[None]
        (s, s_parts), (t, t_parts) = (states_and_projections(m, ids) for m in (student, teacher))
        s, t = (torch.nn.functional.layer_norm(torch.stack(x), [30]) for x in (s, t[::2]))
        hidden += (s - t).square().mean((0, 2)).tolist()
        logs = [[log_relations(x, 5) for x in pair] for pair in zip(s_parts, t_parts, strict=True)]
        relations += sum((q.exp() * (q - p)).sum(-1).mean(0) for p, q in logs).tolist()
    expected = [sum(each) / len(each) for each in (hidden, relations)]
    assert min(expected) > 0.01
    assert ours.losses[3:] == approx(expected, rel=1e-3)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"xlnet", "gpt1", "distilbert"}))
def test_a_student_equal_to_its_teacher_has_no_loss_but_the_hard_one(commands, text, family):
    same = {"model.layers": 2}
    if family in ("bart", "mass", "t5"):
        same["model.decoder_layers"] = 2
    own = {"model.family": family} if family == "qwen3_moe" else {}  # else its student is dense
    ours = one_pass(commands.distill, commands.model(family, **same), text | same | own)
    soft, hard, *others = ours.losses[:5]
    assert [soft, *others] == approx([0] * 4, abs=1e-4) and hard > 1
    assert ours.result["comparison"]["agreement"] == 100


@pytest.mark.parametrize("split", [{"train.zero": 3}, {"cluster.tensor_parallel": 2}])
def test_a_split_student_of_another_width_learns_the_same(commands, text, split):
    teacher = commands.model("qwen3", **{"model.hidden": 32, "model.heads": 4, "model.kv_heads": 2})
    settings = text | {"model.hidden": 16, "model.heads": 2, "model.kv_heads": 2, "train.steps": 4}
    settings |= {"train.lr": 0.01, "train.warmup_steps": 0}
    alone = commands.distill(teacher, settings)
    both = commands.distill(teacher, settings | split | {"cluster.workers": 2})
    for term in ("loss", "hidden_loss", "relations_loss", "grad_norm"):
        assert column(both, term) == approx(column(alone, term), rel=1e-3)


def test_xlnet_is_refused_them_by_name(commands, text):
    words = [f"{key}={value}" for key, value in text.items()]
    given = f"teacher={commands.model('xlnet')}", f"out={commands.path()}"
    assert "XLNet" in commands("distill", "distill-tiny", *given, *words, status=2).stderr
