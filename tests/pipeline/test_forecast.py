import json
from pathlib import Path

import numpy as np
import pytest

from pipeline.launch import ray_workers
from pipeline.recipe import layout
from pipeline.recipe.schema import from_tree
from pipeline.report import forecast, page
from pipeline.resolve import budget, defaults
from pipeline.resolve.run import preview
from pipeline.run.folder import RunFolder
from pipeline.studies import ladder, scaling_law
from tests.support import SMALL, words
from tests.training.commands import column
from training.job.events import StepTimed

SHARES = [0.1 / 2.5**number for number in range(4)]


@pytest.fixture
def text(corpus, tmp_path):
    keys = {key: value for key, value in SMALL.items() if not key.startswith("model.")}
    keys |= {"data.input": corpus, "data.max_documents": 60, "train.trackers": []}
    return words(keys | {"out": tmp_path / "run"})


@pytest.fixture
def timings(monkeypatch):
    """Each timing finds the steps slower than the one before."""
    taken = []

    def run_once(*_):
        taken.append(0.02 * 1.3 ** len(taken))
        return [StepTimed("", step, 0, 1, taken[-1], 0, 0, 0, True, True) for step in range(1, 6)]

    monkeypatch.setattr(ray_workers, "run_once", run_once)
    return taken


def test_the_run_is_the_one_that_was_forecast_and_its_report_shows_both(
    commands, text, timings, monkeypatch
):
    keys = ["decoder", *text, "train.budget=1s"]
    found = commands.json("forecast", *keys)
    run, timed = RunFolder.at(found["out"]), len(timings)
    assert found["low"] < found["valid_loss"] < found["high"]
    assert found["valid_loss"] < found["rungs"][-1]["valid_loss"]
    assert sum(rung["flops"] for rung in found["rungs"]) <= found["flops"] / 5
    assert not run.has_trained and Path(found["plot"]).read_text().count("<svg") == 1
    for rung in found["rungs"]:
        plan = commands.json("plan", rung["out"])
        assert (plan["parameters"], plan["tokens"]) == (rung["parameters"], rung["tokens"])
        assert sum(map(bool, column(rung, "valid_loss"))) == 1
        assert RunFolder.at(rung["out"]).manifest.digest == run.manifest.digest
    assert commands.json("forecast", *keys) == found

    result = commands.json("run", *keys, "train.checkpoint_every=7")
    assert result["step"] == found["steps"] and len(timings) == timed
    drawn = []
    monkeypatch.setattr(page, "_samples", lambda _: [])
    monkeypatch.setattr(page, "svg", lambda chart: drawn.append(chart) or b"")
    assert f"is {found['valid_loss']:.3f}" in Path(page.write([run.url], None)).read_text()
    [lines] = (chart.lines for chart in drawn if "forecast" in chart.title)
    assert lines[-1].points[-1] == pytest.approx((found["flops"], result["valid_loss"]), rel=0.02)

    commands("run", run.url, f"train.steps={found['steps'] + 1}")
    assert forecast.load(RunFolder.at(run.url)) is None


def test_trials_of_one_speed_get_the_same_steps_from_a_time(commands, text, timings):
    keys = ["qwen3-tiny", *text, "model.hidden=16", "train.budget=0.2s", "--seeds", "2"]
    rows = commands.json("sweep", *keys, "--over", "train.lr=0.01,0.02")
    steps = {RunFolder.at(out).recipe().train.steps for row in rows for out in row["runs"]}
    assert len(steps) == len(timings) == 1


def test_a_continued_model_keeps_its_shape_and_its_phases_on_every_rung(commands, text):
    keys = [word for word in text if not word.startswith("tokenizer.")]
    keys += [f"model.init={commands.model('gpt2')}", "train.steps=60"]
    keys += ["train.phases=[{from_step: 10, seq_len: 48}]"]
    found = commands.json("forecast", "gpt2-tiny", *keys)
    tars = [*Path(found["out"]).rglob("phase-data/*/shards/train-*.tar")]
    assert len(tars) > 2 and len({tar.stat().st_ino for tar in tars}) == 1
    assert {rung["parameters"] for rung in found["rungs"]} == {found["parameters"]}
    assert sum(rung["tokens"] for rung in found["rungs"]) <= found["tokens"] / 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [("train.steps=3", "too little for a forecast"), ("data.holdout=0", "Give data.valid")],
)
def test_what_cannot_be_forecast_writes_nothing(commands, text, tmp_path, keys, message):
    assert message in commands("forecast", "gpt2-tiny", *text, keys, status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "line",
    [
        *("bert-base", "albert-base", "t5-base", "qwen3-0.6b", "modernbert-base", "xlnet-tiny"),
        "llama-8b cluster.workers=4 cluster.tensor_parallel=4",
        "decoder train.budget=1e16 train.precision=fp8",
    ],
)
def test_a_rung_is_a_valid_recipe_with_its_share_of_the_flops(line, tmp_path):
    name, *keys = line.split()
    run = preview(defaults.load(name, [*keys, f"out={tmp_path}"]))[0]
    for share in SHARES:
        rung = from_tree(json.loads(ladder.rung(run, share).model_dump_json()))
        arch, whole = rung.architecture(), run.architecture()
        assert budget.flops(rung) == pytest.approx(share * budget.flops(run), rel=0.03)
        assert arch.parameters < whole.parameters and rung.train.steps < run.train.steps
        assert not layout.problem(rung) and arch.head_width % 8 == 0
        starts = [[p.from_step / r.train.steps for p in r.train.phases] for r in (rung, run)]
        assert starts[0] == pytest.approx(starts[1], abs=0.01)


def test_chinchillas_law_is_met_within_one_percent_and_noise_stays_within_the_interval():
    def law(flops):  # the third fit of Hoffmann et al., 2022, at 20 tokens for each parameter
        parameters = (flops / 120) ** 0.5
        return 1.69 + 406.4 / parameters**0.34 + 410.7 / (20 * parameters) ** 0.28

    flops = 1e21 * np.array(SHARES)
    assert scaling_law.extrapolate(flops, law(flops), 1e10, 1e21).loss == pytest.approx(
        law(1e21), 0.01
    )
    noises = np.random.default_rng(0).normal(1, 0.003, (40, len(flops)))
    found = [scaling_law.extrapolate(flops, law(flops) * noise, 1e10, 1e21) for noise in noises]
    assert np.mean([each.low < law(1e21) < each.high for each in found]) >= 0.9
