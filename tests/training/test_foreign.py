"""Models that `transformers` computes, beside the same models in a plain PyTorch loop."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from pytest import approx
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

from data_prep.objectives.base import IGNORED
from pipeline.resolve import jobs
from pipeline.run.folder import RunFolder
from tests.support import ROOT, plain, words
from tests.training.placed import CPU, on
from tests.training.reference import PlainMuon
from training.data.order import Rows
from training.trackers.metrics import read_metrics

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24}
HEADS = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1}
CONFIGS = {
    "gemma3_text": HEADS | {"head_dim": 8, "sliding_window": 8},
    "olmo3": HEADS | {"sliding_window": 8},
    "phi3": HEADS,
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "deberta-v2": SIZES | {"num_attention_heads": 2, "relative_attention": True},
    "gemma2": HEADS | {"head_dim": 8, "final_logit_softcapping": 0.5},
    "granite": HEADS | {"logits_scaling": 0.25},
    "mixtral": HEADS | {"num_local_experts": 4},
}
STEPS = {
    "train.steps": 4,
    "train.batch_size": 5,
    "train.lr": 0.01,
    "train.warmup_steps": 0,
    "train.final_lr_share": 1,
    "train.weight_decay": 1,
    "train.clip": 0.5,
    "train.keep_best": False,
    "train.eval_every": 4,
    "train.precision": "fp32",
    "cluster.device": "cpu",
    "model.dropout": 0,
}


@pytest.fixture(autouse=True)
def _nothing_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def config(tmp_path):
    def write(kind, **changes):
        file = tmp_path / f"{kind}.json"
        file.write_text(json.dumps({"model_type": kind} | CONFIGS[kind] | changes))
        return file

    return write


@pytest.fixture
def own(tmp_path):
    file = shutil.copy(Path(__file__).with_name("own_model.py"), tmp_path / "my-model.py")
    return {"model.family": f"{file}:Mixer"}


@pytest.fixture
def start(commands, text, tmp_path, pieces):
    """Runs `lacuna run` on a recipe of another family, and gives the run."""
    (tmp_path / "pieces.model").write_bytes(pieces)

    def run(keys, status=0, recipe="llama-tiny"):
        brings_one = "model.init" in keys or "teacher" in keys
        tokenizer = {} if brings_one else {"tokenizer.path": tmp_path / "pieces.model"}
        keys = {"out": commands.path()} | text | plain("") | STEPS | tokenizer | keys
        said = commands("run", recipe, *words(keys), status=status)
        return said.stderr if status else RunFolder.at(str(keys["out"]))

    return run


def test_it_trains_in_fp8_and_is_used_in_bf16(start, config, commands):
    runs = [
        start({"model.family": "transformers", "model.config": config("olmo3")} | keys)
        for keys in (
            {"train.precision": "bf16", "train.steps": 2},
            {"train.precision": "fp8", "train.steps": 2, "train.activation_checkpointing": True},
        )
    ]
    usual, ours = ([r["grad_norm"] for r in read_metrics(run.metrics)] for run in runs)
    assert ours == approx(usual, rel=0.1) and ours != approx(usual, rel=1e-4)

    def use():
        commands("generate", runs[1].url, "The class", "--max-new-tokens", 2)
        file = commands.file([{"text": "The class is a name. " * 20}])
        return commands.json("eval", "lm", runs[1].url, file)

    scores, operators = on(CPU, torch.bfloat16, use)
    assert operators.products == {("cpu", torch.bfloat16), ("cpu", torch.float32)}
    assert scores["loss"] == approx(use()["loss"], abs=0.01)


def loaded(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    is_masked = "Masked" in config.architectures[0]
    auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def their_loss(model, job, rows):
    """The loss that the model itself gives for these rows, as one batch."""

    def padded(parts, fill):
        return pad_sequence([torch.tensor(part.astype(int)) for part in parts], True, fill)

    if job.objective.loss == "causal_lm":
        ids = [row["original"] for row in rows]
        return model(input_ids=padded(ids, 0), labels=padded(ids, IGNORED)).loss
    inputs, targets = zip(*map(job.objective.input_and_target, rows), strict=True)
    mask = padded(inputs, -1) >= 0
    return model(padded(inputs, 0), attention_mask=mask, labels=padded(targets, IGNORED)).loss


def assert_follows_a_plain_loop(run, first, **options):
    job = jobs.train_job(run.recipe(), run, run.manifest)
    model, train = loaded(first, **options).train(), job.train
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0},
    ]
    kind = PlainMuon if train.optimizer == "muon" else torch.optim.AdamW
    optimizer = kind(groups, train.lr, (train.beta1, train.beta2), train.eps, train.weight_decay)
    if kind is PlainMuon:
        inside = model.base_model.named_modules()
        optimizer.take({n: m.weight for n, m in inside if isinstance(m, torch.nn.Linear)}, train)
    rows, losses = Rows(job.shards, run.manifest, job.objective, job.seed), []
    for step in range(train.steps):
        loss = their_loss(model, job, [rows.train(5 * step + row) for row in range(5)])
        for parameter in model.parameters():  # an expert without tokens decays like the others
            parameter.grad = torch.zeros_like(parameter)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip)
        optimizer.step()
        losses.append(loss.item())
    records = list(read_metrics(run.metrics))
    assert [record["loss"] for record in records] == approx(losses, abs=1e-4)
    held_out = [rows.valid(index) for index in range(train.eval_examples)]
    for each in (model.eval(), loaded(run.model, **options)):
        assert their_loss(each, job, held_out).item() == approx(records[-1]["valid_loss"], abs=1e-4)
    assert losses[-1] != approx(losses[0], abs=1e-2)


def from_two_workers_to_one(start, keys, zero):
    two = {"cluster.workers": 2, "train.zero": zero, "train.micro_batch_size": 2}
    run = start(keys | two | {"train.stop_at": 2})
    return start(keys | {"out": run.url, "train.micro_batch_size": 4})


@pytest.mark.parametrize(
    ("kind", "zero", "optimizer", "is_fused"),
    [
        ("gemma3_text", 3, "muon", True),
        ("olmo3", 2, "adamw", True),
        ("phi3", 1, "muon", True),
        ("mamba", 3, "adamw", True),
        ("deberta-v2", 3, "adamw", True),
        ("gemma2", 0, "adamw", False),
        ("granite", 0, "muon", True),
        ("mixtral", 3, "adamw", True),
    ],
)
def test_a_config_trains_as_in_a_plain_loop(start, config, kind, zero, optimizer, is_fused):
    keys = {"model.family": "transformers", "model.config": config(kind)}
    first = start(keys | {"train.steps": 1, "train.lr": 0})
    keys |= {"train.optimizer": optimizer, "train.activation_checkpointing": kind == "mamba"}
    run = from_two_workers_to_one(start, keys, zero)
    assert run.recipe().imported.gives_logits != is_fused
    assert_follows_a_plain_loop(run, first.model)


def test_a_users_class_trains_without_its_file_and_travels_into_the_export(start, own, commands):
    first = start(own | {"train.steps": 1, "train.lr": 0})
    run = start(own | {"cluster.workers": 2, "train.zero": 3, "train.stop_at": 2})
    Path(own["model.family"].partition(":")[0]).unlink()
    run = start(own | {"out": run.url})
    assert_follows_a_plain_loop(run, first.model, trust_remote_code=True)
    assert all(record["further_loss"] > 0.1 for record in read_metrics(run.metrics))
    with pytest.raises(ValueError, match="trust_remote_code"):
        loaded(run.model, trust_remote_code=False)
    branch = commands.json("run", run.url, "resume.step=2", f"out={commands.path()}")
    assert branch["loss"] == read_metrics(run.metrics)[-1]["loss"]


def test_a_models_code_runs_only_once_it_is_trusted(start, own, commands, tmp_path, corpus):
    run = start(own)
    written = commands("generate", run.url, "The class", "--max-new-tokens", 3).stdout
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model, trust_remote_code=True)
    model, ids = loaded(run.model, trust_remote_code=True), tokenizer("The class")["input_ids"]
    for _ in range(3):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    assert written == tokenizer.decode(ids, skip_special_tokens=True)

    file, mark = Path(run.model, "my_model.py"), tmp_path / "ran"
    file.write_text(f"{file.read_text()}\nopen({str(mark)!r}, 'w').close()\n")
    shutil.copy(file, own["model.family"].partition(":")[0])
    for command in [("generate", run.url, "The"), ("eval", "lm", run.url, corpus)]:
        assert "lacuna trust" in commands(*command, status=2).stderr
    assert "lacuna trust" in start({"model.init": run.model}, status=2)
    assert "lacuna trust" in commands("plan", run.url, f"out={commands.path()}", status=2).stderr
    shared = shutil.copy(run.recipe_file, tmp_path / "shared.yaml")
    assert "lacuna trust" in commands("plan", shared, f"out={commands.path()}", status=2).stderr
    commands("plan", run.url), commands("report", run.url)
    commands("export", run.url, "--to", commands.path())
    assert not mark.exists()
    commands("trust", file), commands("generate", run.url, "The")
    assert mark.exists()


def test_a_published_model_is_continued_scored_and_planned(start, config, commands, tmp_path):
    published = start({"model.config": config("gemma2")}).model
    run = start({"model.init": published}, recipe="roberta-tiny")
    assert run.recipe().model.family == "transformers"
    assert_follows_a_plain_loop(run, published)
    model = loaded(run.model)
    assert commands.json("plan", run.url)["parameters"] == model.num_parameters()
    assert "train.lr=0.00015 " in commands("plan", "llama-tiny", f"model.init={published}").stderr

    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    ids = torch.tensor([[model.config.bos_token_id, *tokenizer.encode("The class of an object")]])
    expected = model.generate(ids[:, 1:], max_new_tokens=4, do_sample=False)[0]
    written = commands("generate", run.url, "The class of an object", "--max-new-tokens", 4)
    assert written.stdout == tokenizer.decode(expected, skip_special_tokens=True)
    pairs = [("The class is", "The class are not"), ("An object has", "An object of"), ("A", "It")]

    def likelihood(text):
        ids = torch.tensor([[model.config.bos_token_id, *tokenizer.encode(text)]])
        return -model(ids, labels=ids).loss * (ids.shape[1] - 1)

    pairs = [sorted(pair, key=likelihood, reverse=True) for pair in pairs]
    file = commands.file([{"sentence_good": a, "sentence_bad": b} for a, b in pairs])
    assert commands.json("eval", "blimp", run.url, file)["accuracy"] == 100


@pytest.mark.parametrize("kind", ["gemma3_text", "gemma2", "deberta-v2"])
def test_a_student_is_copied_from_such_a_teacher(start, config, kind):
    teacher = start({"model.config": config(kind), "model.layers": 4}).model
    still = {"teacher": teacher, "train.lr": 0, "train.steps": 1, "distill.hidden": 1}
    half = start(still, recipe="distill-tiny")
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in (half.model, teacher))
    assert loaded(half.model).config.num_hidden_layers == 2
    for name, weight in ours.items():
        assert weight.equal(theirs[name.replace(".1.", ".3.")])
    [record] = read_metrics(start(still | {"model.layers": 4}, recipe="distill-tiny").metrics)
    assert (record["soft_loss"], record["hidden_loss"]) == approx((0, 0), abs=1e-5)


@pytest.mark.parametrize("is_taught", [True, False])
def test_such_a_model_and_one_of_ours_teach_each_other(start, config, commands, is_taught):
    ours = {"model.family": "llama", "model.hidden": 24, "model.heads": 2}
    theirs = {"model.config": config("gemma2")}
    teacher = start(ours if is_taught else theirs).model
    keys = {"teacher": teacher, "train.lr": 0, "train.steps": 1, "distill.stored_logits": False}
    run = start(keys | (theirs if is_taught else ours), recipe="distill-tiny")
    job = jobs.train_job(run.recipe(), run, run.manifest)
    rows, total, count = Rows(job.shards, run.manifest, job.objective, job.seed), 0, 0
    for row in map(rows.train, range(5)):
        ids = torch.tensor(row["original"][None, :-1].astype(int))
        log_p, log_q = (loaded(m)(ids).logits.log_softmax(-1) for m in (run.model, teacher))
        total, count = (
            total + F.kl_div(log_p, log_q, reduction="sum", log_target=True),
            count + ids.numel(),
        )
    [record] = read_metrics(run.metrics)
    assert record["soft_loss"] == approx(total.item() / count, abs=1e-4)


def test_phases_change_its_rows_and_its_dropout(start, config):
    keys = {"model.config": config("deberta-v2"), "train.lr": 0, "cluster.workers": 2}
    longer = {"from_step": 2, "seq_len": 48}
    phases = [longer], [longer, {"from_step": 3, "dropout": 0.3}]
    runs = [start(keys | {"train.phases": each, "train.precision": "bf16"}) for each in phases]
    without, with_it = ([r["grad_norm"] for r in read_metrics(run.metrics)] for run in runs)
    assert all(map(math.isfinite, with_it))
    assert [a == b for a, b in zip(without, with_it, strict=True)] == [True, True, False, False]


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({}, {"cluster.tensor_parallel": 2, "cluster.workers": 2}, "tensor parallelism"),
        ({}, {"data.mask_documents": True}, "data.mask_documents"),
        ({}, {"train.locality_share": 0.5}, "train.locality_share does not work"),
        ({}, {"model.rope_base": 500}, "model.rope_base works for"),
        ({}, {"objective.name": "masked"}, "does not fit objective.name"),
        ({"max_position_embeddings": 16}, {}, "data.seq_len=32 is above"),
        ({"model_type": "pegasus"}, {}, "an encoder and a decoder"),
        ({"model_type": "vit"}, {}, "no causal or masked language model"),
        ({}, {"train.phases": [{"from_step": 2, "rope_base": 500}]}, "a rope_base in train.phases"),
        ({"num_key_value_heads": 3}, {}, "does not run with this config"),
    ],
)
def test_what_it_cannot_have_is_refused_by_name(start, config, changes, keys, message):
    assert message in start({"model.config": config("olmo3", **changes)} | keys, status=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x.cumsum(1)", "x.sum(1, keepdim=True)", "lets a token see those after it"),
        ("* self.signs", "* self.signs.add_(self.training)", "its buffer signs changes"),
        (
            "Embedding(config.vocab_size,",
            "Embedding(-config.vocab_size // 64 * -64,",
            "config.vocab_size rows",
        ),
        ("labels[:, 1:] >= 0", "labels[:, 1:] != -1", "must ignore a label of -100"),
        ("self.post_init()", "pass", "must call self.post_init()"),
        ("import torch\n", "import neighbour\n", "Only this one file travels"),
        ("class Mixer(", "class Other(", "no subclass of PreTrainedModel named Mixer"),
    ],
)
def test_a_faulty_class_is_refused_before_any_work(start, own, old, new, message, tmp_path):
    file = tmp_path / "my-model.py"
    file.write_text(file.read_text().replace(old, new))
    assert message in start(own | {"out": tmp_path / "refused"}, status=2)
    assert not (tmp_path / "refused").exists()


def test_the_manuals_example(commands, tmp_path, monkeypatch, texts):
    page = (ROOT / "docs/any-architecture.md").read_text().split("\n## ")[1]
    code, config, script = re.findall(r"```\w+\n(.*?)```", page, re.S)
    assert len((code + config + script).splitlines()) < 40
    monkeypatch.chdir(tmp_path)
    Path("my-text").mkdir()
    files = {"my_model.py": code, "config.json": config, "unseen.txt": texts[0][:999]}
    for name, content in (files | {"my-text/a.txt": "\n\n".join(texts[1:9])}).items():
        Path(name).write_text(content)
    short = "train.steps=3", "train.batch_size=2", "train.eval_examples=2", "cluster.device=cpu"
    lines = [line.split()[1:] for line in script.splitlines()]
    *_, first, second = (commands.json(*line, *short * (line[0] == "run")) for line in lines)
    assert 1e-4 < abs(first["bits_per_byte"] - second["bits_per_byte"]) < 0.5
    original, changed = (
        next(iter(read_metrics(f"runs/{r}/metrics.jsonl"))) for r in ("original", "changed")
    )
    assert original["batch"] == changed["batch"]
    assert (
        type(
            loaded("runs/changed/model", trust_remote_code=True).model.layers[0].mlp.act_fn
        ).__name__
        == "SquaredReLU"
    )


@pytest.mark.parametrize("options", [{}, {"trust_remote_code": True}])
def test_a_qwen2_export_splits_text_as_in_training(start, texts, options):
    run = start({"train.steps": 1}, recipe="qwen2-tiny")
    ours = Tokenizer.from_file(f"{run.tokenizer}/tokenizer.json").encode(texts[0]).ids
    theirs = transformers.AutoTokenizer.from_pretrained(run.model, **options)
    assert theirs.encode(texts[0]) == ours
    theirs.save_pretrained(f"{run.url}/saved")


SUBCLASS = """
import torch, transformers

class Mine(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        del self.model.layers[1]
        self.extra = torch.nn.Linear(4, 4)

    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = output.logits.view(*output.logits.shape[:2], self.config.vocab_size)
        return output
"""


def test_a_users_class_takes_a_published_models_weights(commands, text, tmp_path):
    (tmp_path / "mine.py").write_text(SUBCLASS)
    keys = text | {"model.family": f"{tmp_path}/mine.py:Mine", "cluster.device": "cpu"}
    parent = commands.model("llama", **{"model.layers": 2})
    out = commands.path()
    said = commands("run", "llama-tiny", *words(keys | {"model.init": parent, "out": out})).stderr
    assert re.search("not used: model.layers.1.*\n.*at random: extra.weight, extra.bias", said)
    assert not RunFolder.at(str(out)).recipe().train.head_steps
    other = words(keys | {"model.init": commands.model("qwen2"), "out": commands.path()})
    assert "takes a llama config" in commands("run", "llama-tiny", *other, status=2).stderr


@pytest.mark.parametrize("recipe", ["llama-1b", "modernbert-base", "bert-tiny", "t5-tiny"])
def test_any_recipe_takes_a_config_and_keys_change_it(commands, tmp_path, recipe):
    sizes = {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "n_positions": 8192,
    }
    (tmp_path / "c.json").write_text(json.dumps(sizes | {"model_type": "gpt2", "attn_pdorp": 0}))
    keys = f"model.config={tmp_path}/c.json", "model.layers=3", "tokenizer.vocab_size=500"
    said = commands("plan", recipe, *keys, f"out={commands.path()}", "--json")
    figures = json.loads(said.stdout)
    config = transformers.GPT2Config(
        **sizes | {"num_hidden_layers": 3}, vocab_size=figures["vocabulary"]
    )
    assert figures["parameters"] == transformers.GPT2LMHeadModel(config).num_parameters()
    assert "key attn_pdorp of its config. Did you mean attn_pdrop?" in said.stderr
