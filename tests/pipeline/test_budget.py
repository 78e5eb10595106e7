"""A budget or a size becomes plain keys."""

import json

import pytest
import transformers

from data_prep.errors import InputError
from pipeline.diagnostics.plan import plan
from pipeline.launch import ray_workers
from pipeline.resolve import hardware
from pipeline.resolve.budget import Pace, for_training
from pipeline.resolve.choices import Facts
from pipeline.resolve.defaults import load
from pipeline.resolve.hardware import Hardware
from pipeline.resolve.run import ResolvedRun, preview
from pipeline.run.folder import RunFolder
from tests.pipeline.conftest import finetune, pretrain
from training.job.events import StepTimed
from training.trackers.metrics import read_metrics

TEXT = ["data.input=corpus.txt", "data.text_unit=line", "cluster.device=cpu", "out=run"]
SMALL = [*TEXT, "data.seq_len=16", "train.precision=fp32", "train.trackers=null"]


def planned(name, *keys, device="h100"):
    return plan(load(name, keys), Hardware(device))


@pytest.mark.parametrize(
    ("name", "budget"),
    [("decoder", 1e13), ("encoder", 1e19), ("gpt2-small", 3e18), ("bert-base", 1e19)],
)
def test_a_plan_spends_its_flops_on_any_number_of_workers(name, budget):
    one, many = (planned(name, f"train.budget={budget}", f"cluster.workers={n}") for n in (1, 24))
    assert one["flops"] == pytest.approx(budget, rel=0.01)
    for key in ("parameters", "steps", "tokens", "batch_size", "lr"):
        assert one[key] == many[key]


@pytest.mark.parametrize(("budget", "seconds", "workers"), [("10min", 600, 1), ("60 h", 216e3, 8)])
def test_a_plan_fills_its_time_and_fits_its_devices(budget, seconds, workers):
    figures = planned("decoder", f"train.budget={budget}", f"cluster.workers={workers}")
    assert 0.9 < figures["chosen"]["seconds"] / seconds <= 1
    assert figures["chosen"]["fits"] and not figures["chosen"]["idle_share"]


@pytest.mark.parametrize("flops", [1e19, 1e20, 1e21, 1e22, 1e23])
def test_a_large_run_is_within_a_factor_of_two_of_olmos(flops):
    """OLMo's ladder has 20 tokens for each parameter, and 160 rows of 2,048 at 108M of them."""
    recipe = preview(load("decoder", [f"train.budget={flops}"]))[0]
    theirs = (flops / 6 / 20) ** 0.5
    assert 0.5 < recipe.architecture().parameters / theirs < 2
    batch = recipe.train.batch_size * recipe.data.seq_len
    nanochat = 524_288 * ((flops / 6 * 10) ** 0.5 / 1.2e9) ** 0.383
    olmo = 160 * 2048 * (theirs / 108e6) ** (2 / 3)
    assert any(0.5 < batch / peer < 2 for peer in (nanochat, olmo))


@pytest.mark.parametrize("name", ["decoder", "encoder", "gpt2-tiny", "t5-tiny"])
@pytest.mark.parametrize(("size", "count"), [("700k", 7e5), ("125M", 125e6), ("1.3e9", 1.3e9)])
def test_a_size_gives_that_many_parameters(name, size, count):
    assert planned(name, f"model.size={size}")["parameters"] == pytest.approx(count, rel=0.1)


def test_given_keys_win_and_the_others_fit_them():
    keys = ["train.budget=1e18", "model.layers=5", "train.batch_size=7", "train.lr=3e-3"]
    recipe = preview(load("decoder", [*keys, "model.heads=6", "cluster.workers=2"]))[0]
    assert (recipe.model.layers, recipe.train.batch_size, recipe.train.lr) == (5, 7, 3e-3)
    assert recipe.model.heads == 6 and not recipe.model.hidden % 12
    assert preview(load("decoder", ["train.steps=77"]))[0].train.steps == 77
    split = ["train.budget=1e17", "cluster.workers=8", "cluster.tensor_parallel=8"]
    assert not preview(load("decoder", split))[0].model.heads % 8


@pytest.mark.parametrize("length", ["train.budget=3e13", "model.size=1M", "model.size=30M"])
def test_a_size_suits_fp8(length):
    keys = [length, "train.precision=fp8", "cluster.workers=2", "cluster.tensor_parallel=2"]
    model = preview(load("decoder", keys))[0].model
    assert not model.hidden % 32 and not model.ffn % 32


@pytest.mark.parametrize(("tokens", "rows"), [(1_800_000, 12), (500_000, 4), (20_000_000, 32)])
def test_a_wide_model_on_few_tokens_gets_a_larger_batch_while_steps_are_left(tokens, rows):
    keys = ["model.hidden=192", "data.seq_len=256", f"train.tokens={tokens}"]
    assert planned("decoder", *keys)["batch_size"] == rows


def test_scarce_text_gets_a_smaller_model_and_ends_early(project, commands):
    keys = ["train.budget=10h", "--device", "h100"]
    scarce = commands("plan", "decoder", "data.input=corpus.txt", *keys)
    assert "would only harm" in scarce.stderr
    figures = commands.json("plan", "decoder", "data.input=corpus.txt", *keys)
    assert figures["passes"] < 4 and figures["parameters"] < 1e6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["train.budget=10"], "should be a time"),
        (["train.budget=10m"], "should be a time"),
        (["train.budget=-1h"], "should be a time"),
        (["train.budget=1e6"], "would give 0 steps"),
        (["model.size=large"], "should be auto"),
        (["model.size=2k"], "the nearest has"),
        (
            ["model.size=1M", "model.init=finished", "model.family=bert", "data.seq_len=16"],
            "shapes a new model",
        ),
        (["model.hidden=30", "model.heads=4"], "multiple|even"),
    ],
)
def test_what_cannot_hold_is_refused(project, keys, message):
    with pytest.raises(InputError, match=message):
        preview(load("encoder", keys))


@pytest.mark.parametrize("name", ["decoder", "encoder"])
def test_a_run_stores_plain_keys_and_goes_on_with_them(project, commands, name):
    command = ["run", name, *SMALL, "train.budget=1e8"]
    said = commands(*command, "train.stop_at=3").stderr
    first = RunFolder.at("run").recipe()
    assert f"train.steps={first.train.steps}: they fill train.budget=1e8" in said
    assert first.train.budget is None and first.model.size is None

    assert "Chose" not in commands(*command, "cluster.workers=2").stderr
    assert read_metrics("run/metrics.jsonl")[-1]["step"] == first.train.steps
    model = transformers.AutoModel.from_pretrained("run/model")
    assert model.config.hidden_size == first.model.hidden
    assert "model.size cannot change" in commands(*command, "model.size=1M", status=2).stderr

    commands("run", "run", "train.budget=1.5e8")
    assert RunFolder.at("run").recipe().train.steps == pytest.approx(1.5 * first.train.steps, abs=2)


@pytest.fixture
def step_s(monkeypatch):
    """The workers' steps seem to take a second, and one waits for the compiler."""

    def run_once(function, settings, out):
        times = enumerate([9, 1, 1, 30, 1, 1], 1)
        return [StepTimed("", step, 0, 1, s, 0, 0, 0, True, True) for step, s in times]

    monkeypatch.setattr(ray_workers, "run_once", run_once)


def test_a_time_becomes_the_steps_that_the_workers_manage(project, commands, step_s):
    given = [word for word in pretrain("train.budget=12s")[1:] if "train.steps" not in word]
    given = [word.replace("eval_examples=2", "eval_examples=10000") for word in given]
    commands("prepare", *given)
    assert "measured speed" in commands("train", "run", "train.stop_at=2").stderr
    recipe = RunFolder.at("run").recipe()
    assert 8 <= (steps := recipe.train.steps) < 12 and recipe.train.eval_examples == 10000
    assert "Timing" not in commands("run", *given).stderr
    assert read_metrics("run/metrics.jsonl")[-1]["step"] == steps


def test_only_the_held_out_rows_that_exist_take_time():
    recipe = preview(load("decoder", ["train.budget=1min"]))[0].changed("train", eval_examples=512)
    pace = Pace(for_steps=1)
    few, many = (for_training(recipe, Facts(held_out=n), pace).recipe for n in (8, 9999))
    assert few.train.eval_examples == 512
    assert few.train.steps // few.train.eval_every >= 9 > many.train.steps // many.train.eval_every


def test_a_continued_model_and_a_task_take_a_budget(project, commands):
    keys = [f"model.init={commands.model('gpt2')}", "train.budget=1e8", "train.batch_size=2"]
    commands("run", "decoder", *SMALL, *keys)
    assert commands.json("plan", "run")["flops"] == pytest.approx(1e8, rel=0.1)
    assert RunFolder.at("run").recipe().train.optimizer == "adamw"
    commands(*finetune("train.budget=2e7", "train.batch_size=2", out="task"))
    assert RunFolder.at("task").recipe().train.steps > 2


@pytest.mark.parametrize(
    ("init", "stock"), [(True, "BertForPreTraining"), (False, "BertForMaskedLM")]
)
def test_encoder_trains_a_bert_without_pairs(project, commands, init, stock):
    new = ["model.family=bert", "objective.name=masked"]
    start = [f"model.init={commands.model('bert')}"] if init else new
    keys = ["train.budget=5e7", "train.batch_size=2", "train.stop_at=1"]
    commands("run", "encoder", *SMALL, *start, *keys)
    commands("run", "run", "train.stop_at=null", "cluster.workers=2", "train.zero=3")
    assert RunFolder.at("run").recipe().objective.name == "masked"
    kind = getattr(transformers, stock)
    model, report = kind.from_pretrained("run/model", output_loading_info=True)
    assert model.config.architectures == [stock] and not any(report.values())


def test_another_budget_keeps_to_the_limit_on_passes(project, commands, step_s):
    """A phase from the first step on leaves none that has the run's own rows."""
    command = ["run", "decoder", *SMALL, "train.phases=[{from_step: 1, seq_len: 32}]"]
    commands(*command, "train.stop_at=1")
    steps = RunFolder.at("run").recipe().train.steps
    for budget in ("3min", "180s"):  # the recipe's own
        assert "Chose" not in commands("plan", "run", f"train.budget={budget}").stderr
    for budget in ("10h", "1e15"):
        assert "would only harm" in commands("plan", "run", f"train.budget={budget}").stderr
        assert commands.json("plan", "run", f"train.budget={budget}")["steps"] == steps


def test_an_earlier_releases_run_takes_a_time_once(project, commands):
    path = project / "finished/metrics.jsonl"

    def time_steps(seconds):
        records = [record | {"step_s": seconds} for record in read_metrics(str(path))]
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))

    time_steps(1.0)
    commands("run", "finished", "train.budget=16s", "train.stop_at=9")
    assert 14 <= (steps := RunFolder.at("finished").recipe().train.steps) <= 16
    time_steps(1.08)
    assert commands.json("plan", "finished", "train.budget=16s")["steps"] == steps
    path.unlink()
    assert "no metrics" in commands("plan", "finished", "train.budget=1h", status=2).stderr


@pytest.mark.parametrize("key", ["tokenizer.path", "data.prepared"])
def test_a_size_and_flops_count_a_given_tokenizers_pieces(project, commands, key):
    assert "vocab_size" not in commands("plan", "decoder", f"{key}=finished").stderr
    sized = planned("decoder", f"{key}=finished", "model.size=100k")
    assert sized["parameters"] == pytest.approx(1e5, rel=0.1)
    spent = planned(
        "decoder", f"{key}=finished", "train.budget=1e8", "train.batch_size=1", "data.seq_len=16"
    )
    assert spent["flops"] == pytest.approx(1e8, rel=0.05)


def test_a_size_is_fitted_to_gpus_that_this_machine_lacks(project, monkeypatch):
    monkeypatch.setattr(hardware, "_own_gpu", lambda: (None, None))
    keys = ["data.input=corpus.txt", "cluster.device=gpu", "cluster.workers=8"]
    assert ResolvedRun(load("decoder", [*keys, "model.size=13B"])).recipe.train.zero == 3
    assert preview(load("decoder", [*keys, "model.size=1B"]))[0].train.zero != 3
    monkeypatch.setattr(hardware, "_own_gpu", lambda: ("unknown", 8.0))
    assert preview(load("decoder", [*keys, "model.size=1B"]))[0].train.zero == 3
