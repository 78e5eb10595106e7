"""The held-out loss of each source, batches that are mixed as they are read, and `lacuna mix`."""

import random
import shlex
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import transformers
from pytest import approx

import lacuna
from data_prep.corpus.build import Corpus
from data_prep.shards import windows
from data_prep.shards.build import Sharding
from pipeline.run.folder import RunFolder
from pipeline.studies import mix
from pipeline.studies.mixing_law import Space
from tests.support import SMALL, prepare, small_recipe, tree_bytes, words, write_jsonl
from tests.training.reference import their_loss
from training.data.order import MixedRows, Rows
from training.job.train_job import Mix
from training.trackers.metrics import last_record


def digits(count, seed):
    rng = random.Random(seed)
    return [" ".join(str(rng.randrange(1000)) for _ in range(60)) for _ in range(count)]


@pytest.fixture
def keys(tmp_path, texts, pieces, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.model").write_bytes(pieces)
    write_jsonl(Path("prose.jsonl"), texts[:30])
    write_jsonl(Path("<b>.jsonl"), digits(30, 0))
    data = {"data.input": ["prose.jsonl", "<b>.jsonl"], "tokenizer.path": "my.model"}
    return SMALL | data | {"train.trackers": [], "out": "run"}


def test_each_source_s_loss_is_that_of_transformers_on_its_rows(commands, keys):
    keys |= {"data.holdout": 0.3, "train.steps": 2, "cluster.workers": 2}
    said = commands("run", "gpt2-tiny", *words(keys), "train.micro_batch_size=2").stderr
    run = RunFolder.at("run")
    model = transformers.AutoModelForCausalLM.from_pretrained(run.model)
    objective, manifest, record = run.recipe().objective, run.manifest, last_record(run.metrics)
    rows, sizes = Rows(run.shards, manifest, objective, 0), manifest.parts["valid"]
    losses, first = [], 0
    for name, size in sizes.items():
        count = 5 if size == max(sizes.values()) else 4  # of train.eval_examples=9
        held = list(map(rows.valid, range(first, first + count)))
        losses.append(their_loss(model, objective, manifest.vocabulary, held, 32).item())
        assert record[f"valid_loss/{name}"] == approx(losses[-1], abs=1e-4)
        assert f"{record[f'valid_loss/{name}']:.3f} on {name}" in said
        first += size
    assert record["valid_loss"] == approx(np.average(losses, 0, list(sizes.values())), abs=2e-3)
    assert record["bits_per_byte/prose.jsonl"] < record["bits_per_byte/<b>.jsonl"]

    commands("report", "run")
    page = Path(run.report).read_text()
    assert "<td>&lt;b&gt;.jsonl" in page and f"{record['bits_per_byte/prose.jsonl']:.3f}" in page


def test_batches_follow_the_weights_and_repeat_a_share_of_each_source(keys, pieces, monkeypatch):
    monkeypatch.setattr(windows, "_MIN_SHARD_TOKENS", 3000)
    prepare(small_recipe("gpt2", keys | {"data.source_share": 1}), pieces)
    run = RunFolder.at("run")
    stored, sizes = Rows(run.shards, run.manifest, None, 0), run.manifest.parts["train"].values()
    [prose, numbers] = sizes
    source_of = {stored.train(n)["original"].tobytes(): n >= prose for n in range(sum(sizes))}

    rows, again = (MixedRows(Mix([1, 3], 0.4), run.shards, run.manifest, None, 0) for _ in "ab")
    drawn = [rows.train(n)["original"].tobytes() for n in range(8 * prose)]
    assert all(sum(map(source_of.get, drawn[n : n + 4])) == 3 for n in range(len(drawn) - 3))
    for source, size in enumerate((prose, numbers)):
        times = Counter(row for row in drawn if source_of[row] == source).values()
        assert len(times) == round(0.4 * size) and max(times) - min(times) <= 1
    own = range(len(drawn) - 1, 0, -37)
    assert [row["original"].tobytes() for row in again.train_only(own)] == [drawn[n] for n in own]


@pytest.mark.parametrize("passes", [[0.2, 1.5, 0.6, 2], [2, 40, 6, 20], [0.01, 900, 0.1, 0.1]])
def test_the_search_nears_the_best_weights_of_another_law(passes):
    """Sources stand in for each other, and repeated text loses its worth as Muennighoff found."""
    space, rng = Space(np.array(passes), 9), np.random.default_rng(0)
    worth = np.array([[0.15, 1, 0.2, 0.01], [0.2, 0.15, 1, 0.01]])

    def loss(weights):
        fresh = 5 * -np.expm1(-np.multiply(weights, passes) / 5) / passes
        return (3 * (fresh @ worth.T) ** -0.1).mean(-1)

    tried = {}

    def losses_of(mixtures):
        tried.update({each: loss(each) + rng.normal(0, 0.003) for each in mixtures})
        return tried

    found = mix.search(space, 16, losses_of)
    grid = [space.nearest(each) for each in rng.dirichlet([0.5] * 4, 1500)]
    assert len(tried) <= 16 and sum(found) == approx(1, abs=0.002)
    assert loss(found) < loss(grid).min() + 0.015
    assert found[1] * passes[1] <= 9.05


def test_mix_favours_the_source_that_is_like_the_target_and_prepares_once(commands, keys):
    write_jsonl(Path("target.jsonl"), digits(3, 1))
    keys |= {"data.valid": "target.jsonl", "train.steps": 26, "model.hidden": 12}
    keys |= {"train.phases": [{"from_step": 25, "weights": [1, 3]}]}
    command = ["mix", "gpt2-tiny", *words(keys), "--trials", "6", "--size", "0.5"]
    with (
        mock.patch.object(Corpus, "begin", autospec=True, side_effect=Corpus.begin) as read,
        mock.patch.object(Sharding, "begin", autospec=True, side_effect=Sharding.begin) as made,
        commands.serving_the_api(),
    ):
        found = lacuna.mix("gpt2-tiny", keys, trials=6, size=0.5)
    assert read.call_count == made.call_count == 1
    assert found["weights"][1] > 0.7 > found["natural"][1] and found["tokens"] == 24 * 7 * 32

    trial = RunFolder.at(found["trials"][0]["out"])
    recipe, rows = trial.recipe(), trial.manifest.parts["train"]["<b>.jsonl"]
    drawn = recipe.data.weights[1] * recipe.train.steps * recipe.train.batch_size
    assert drawn / (recipe.data.source_share * rows) == approx(recipe.data.weights[1] * 168 / rows)

    before = tree_bytes("run")
    *_, pasted, last = commands(*command).stdout.splitlines()
    assert tree_bytes("run") == before
    commands("prepare", "gpt2-tiny", *words(keys), *shlex.split(pasted), shlex.split(last)[1])
    mixed = [entry["mixed_tokens"] for entry in RunFolder.at("run").manifest.inputs]
    assert mixed[1] / sum(mixed) == approx(found["weights"][1], abs=0.01)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("data.valid=null", "data.valid=FILE"),
        ("data.input=prose.jsonl", "two sources or more"),
        ("--trials 5", "too few for 2 sources"),
        ("--size 2", "share of the run's FLOPs"),
        ("data.input=[prose.jsonl,absent]", "absent does not exist"),
    ],
)
def test_a_wrong_mix_is_refused_and_writes_nothing(commands, keys, line, message):
    given = *words(keys), "data.valid=<b>.jsonl", *line.split()
    assert message in commands("mix", "gpt2-tiny", *given, status=2).stderr
    assert not Path("run").exists()
