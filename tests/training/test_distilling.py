"""Students, beside a plain loop of two `transformers` models."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from pytest import approx

from benchmarks.peer import distillation_losses, peer_batch
from data_prep.errors import InputError
from data_prep.shards.manifest import Manifest
from pipeline.report import page
from pipeline.resolve import defaults
from pipeline.resolve.architecture import with_shape
from pipeline.run.folder import RunFolder
from tests.support import words
from tests.training.commands import column, examples
from tests.training.without_deepspeed import one_pass
from training.checkpoint import imported
from training.data.order import Rows
from training.model.student import chosen_layers, kept_layers
from training.tasks.finetune import MultiLabel, Regression
from training.tasks.labelling import Labelling

TERMS = ("soft", "hard", "cosine")


@pytest.mark.parametrize(
    ("family", "kind", "layers"),
    [
        ("bert", "DistilBertForMaskedLM", {"n_layers": 2}),
        ("roberta", "RobertaForMaskedLM", {"num_hidden_layers": 2}),
        ("gpt2", "GPT2LMHeadModel", {"n_layer": 2}),
        ("bart", "BartForConditionalGeneration", {"encoder_layers": 4, "decoder_layers": 2}),
    ],
)
def test_a_step_equals_a_plain_one(commands, text, family, kind, layers):
    folder = commands.model(family, **{"model.layers": 4})
    split = {"cluster.workers": 2, "train.micro_batch_size": 2, "train.lr": 0}
    usual = {"distill.cosine": 1, "distill.temperature": 2, "distill.layers": "spread"}
    result = commands.distill(folder, text | split | (usual if family == "gpt2" else {}))
    student, report = getattr(transformers, kind).from_pretrained(
        result["model"], output_loading_info=True
    )
    assert not any(report.values()) and student.config.architectures == [kind]
    assert layers.items() <= student.config.to_dict().items()
    teacher = getattr(transformers, kind.replace("Distil", "")).from_pretrained(folder)

    run = RunFolder.at(result["out"])
    objective, manifest = run.recipe().objective, Manifest.load(run / "shards")
    rows = Rows(run / "shards", manifest, objective, 0)
    assert objective.online or family == "gpt2"

    def terms(rows):
        batch = peer_batch(student.config.model_type, objective, manifest.vocabulary, rows)
        if family == "gpt2":
            batch["labels"] = torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row["original"][1:]) for row in rows], True, -100
            )
        return distillation_losses(student, teacher, batch, 2)

    soft, hard, cosine = plain = terms(list(map(rows.train, range(5))))
    (loss := 5 * soft + 2 * hard + cosine).backward()
    assert [column(result, f"{name}_loss")[0] for name in TERMS] == approx(
        [t.item() for t in plain], abs=1e-4
    )
    assert result["loss"] == approx(loss.item(), abs=1e-3)
    norm = torch.nn.utils.get_total_norm([p.grad for p in student.parameters()]).item()
    assert column(result, "grad_norm") == approx([norm], rel=1e-3)

    ours, theirs = run.checkpoint(1).weights(), imported.weights(run / "teacher")
    stack = "decoder" if family in ("gpt2", "bart") else "encoder"
    assert np.array_equal(ours[f"{stack}.1.ffn_in_weight"], theirs[f"{stack}.3.ffn_in_weight"])
    figures = result["comparison"]
    assert sum(weight.size for weight in ours.values()) == student.num_parameters()
    assert figures["student"]["parameters"] == student.num_parameters()
    held_out = terms(list(map(rows.valid, range(4))))[1].item()
    assert [figures["student"]["loss"], *column(result, "valid_hard_loss")] == approx(
        [held_out] * 2, abs=1e-4
    )
    assert "Beside its teacher" in Path(page.write([run.url], None)).read_text()


@pytest.mark.parametrize(
    "family", ["roberta", "gpt3", "llama", "qwen3", "modernbert", "mass", "t5", "xlnet"]
)
def test_a_student_equal_to_its_teacher_has_no_soft_or_cosine_loss(commands, text, family):
    same = {"model.layers": 2, "model.decoder_layers": 2 if family in ("mass", "t5") else None}
    ours = one_pass(commands.distill, commands.model(family), text | same)
    soft, hard, cosine = ours.losses
    assert [soft, cosine] == approx([0, 0], abs=1e-5) and hard > 1
    assert ours.result["comparison"]["agreement"] == 100


@pytest.mark.parametrize(("more", "workers"), [("teacher", 1), ("student", 2)])
def test_tables_may_have_spare_rows(commands, text, more, workers):
    shape = {"model.hidden": 32, "model.heads": 2, "model.kv_heads": 2}
    folders = {
        "teacher": commands.model("llama", **shape),
        "student": commands.model("llama", **shape, **{"model.layers": 1}),
    }
    models = {k: transformers.LlamaForCausalLM.from_pretrained(v) for k, v in folders.items()}
    size = models[more].config.vocab_size
    models[more].resize_token_embeddings(size + 63, mean_resizing=False)
    models[more].save_pretrained(folders[more])
    keys = {"model.init": folders["student"], "train.lr": 0}
    keys |= {"distill.temperature": 2, "distill.stored_logits": False}
    keys |= {"cluster.workers": workers, "cluster.tensor_parallel": workers}
    result = commands.distill(folders["teacher"], text | keys)

    run = RunFolder.at(result["out"])
    rows = Rows(run.shards, Manifest.load(run.shards), run.recipe().objective, 0)
    terms = []
    for row in map(rows.train, range(5)):
        ids = torch.tensor(row["original"][None, :-1].astype(np.int64))
        log_p = (models["student"](ids).logits[0] / 2).log_softmax(1)[:, :size]
        log_q = (models["teacher"](ids).logits[0, :, :size] / 2).log_softmax(1)
        terms.append(4 * (log_q.exp() * (log_q - log_p)).sum(1))
    assert column(result, "soft_loss") == approx([torch.cat(terms).mean().item()], abs=1e-3)


def test_the_layers_and_the_soft_loss_on_paper():
    assert chosen_layers(12, 6) == [0, 2, 4, 7, 9, 11]
    ours, theirs = torch.zeros(1, 2), torch.tensor([[2.0, 0]])
    for kind, expected in ((Labelling, 0.4438), (MultiLabel, 0.4438 / 2), (Regression, 2)):
        assert kind(None, None, 0).soft_loss(ours, theirs, 2).item() == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("zero", "precision"), [(1, "fp32"), (3, "fp32"), (0, "bf16"), (2, "bf16")]
)
def test_a_narrower_student_on_any_split(commands, text, zero, precision):
    teacher = commands.model("bert")
    settings = text | {
        "model.hidden": 20,
        "train.steps": 4,
        "distill.positions": "targets" if zero == 1 else "all",
        **({"distill.narrower": "random"} if zero < 2 else {}),
    }
    alone = commands.distill(teacher, settings)
    settings |= {"cluster.workers": 2, "train.zero": zero, "train.precision": precision}
    settings |= {"out": commands.path()}
    commands.distill(teacher, settings | {"train.stop_at": 2})
    teacher.rename(teacher.with_name("gone"))
    split = commands.distill(teacher, settings)
    assert column(split, "loss") == approx(
        column(alone, "loss"), abs=1e-4 if precision == "fp32" else 0.1
    )
    saved = RunFolder.at(split["out"]).checkpoint(4)
    assert saved.shapes["projection_weight"] == [30, 20]
    spread = 0.02 if zero < 2 else 0.2  # that of new weights, or of the teacher's
    assert saved.weight("tokens").std() == approx(spread, rel=0.05)
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(
        split["model"], output_loading_info=True
    )
    assert not any(report.values()) and model.config.dim == 20


def test_the_hard_loss_alone_needs_no_teacher_in_the_workers(commands, text):
    teacher = commands.model("bert")
    both, hard = (
        commands.distill(teacher, text | more)
        for more in ({}, {"distill.soft": 0, "distill.cosine": 0})
    )
    assert column(hard, "hard_loss") == approx(column(both, "hard_loss"), abs=1e-4)
    assert column(hard, "soft_loss") == [None]


@pytest.mark.parametrize(
    ("family", "task"),
    [("bert", "classify"), ("t5", "tag"), ("modernbert", "qa"), ("bart", "translate")],
)
def test_a_fine_tuned_teacher_on_its_task(commands, family, task):
    model, file = commands.model(family, rough=False), commands.file(examples(task, 60))
    quick = {"train.steps": 30, "train.batch_size": 8, "data.seq_len": 32, "train.lr": 3e-3}
    quick |= {"task.source_vocab_size": 300, "task.target_len": 12}
    teacher = commands.finetune(task, model, file, quick)
    settings = quick | {"data.train": file, "data.valid": file, "distill.hard": 0}
    result = commands.distill(teacher["out"], settings | {"model.reset": True})
    soft = column(result, "soft_loss")
    assert np.mean(soft[-5:]) < soft[0] / 2
    assert result["comparison"]["teacher"]["loss"] == approx(teacher["valid_loss"], abs=1e-4)
    assert result["scores"].keys() == teacher["scores"].keys()
    if family != "bart":
        taught = quick | {"teacher": teacher["out"], "train.steps": 1}
        soft, *_ = one_pass(commands.finetune, task, model, file, taught).losses
        assert soft > 0


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", {"model.layers": 3}, "teacher, which has 2"),
        ("bert", {"model.family": "gpt2"}, "does not fit"),
        ("bert", {"task.name": "classify"}, "Fine-tune it first"),
        ("bert", {"data.train": "a.csv"}, "needs a task"),
        ("bert", {"data.seq_len": 128}, "positions"),
        ("bert", {"teacher": None}, "teacher is not set"),
    ],
)
def test_what_cannot_be_distilled_is_refused(commands, text, family, settings, message):
    with pytest.raises(InputError, match=message):
        commands.distill(commands.model(family), text | settings)


def test_a_modernberts_student_copies_layers_of_its_own_kinds(tmp_path):
    transformers.ModernBertConfig().save_pretrained(tmp_path)
    recipe = defaults.load("distill-tiny", words({"teacher": tmp_path, "out": tmp_path / "run"}))
    shaped = with_shape(recipe, RunFolder.at(recipe.out))
    kept = kept_layers(shaped.imported, shaped.imported_teacher, "encoder")
    assert kept == sorted(set(kept))
    assert [layer % 3 == 0 for layer in kept] == [layer % 3 == 0 for layer in range(11)]


def test_the_student_of_bert_base_has_distilberts_size(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    recipe = defaults.load("distill-tiny", words({"teacher": tmp_path, "out": tmp_path / "run"}))
    shaped = with_shape(recipe, RunFolder.at(recipe.out))
    assert shaped.imported.parameters == 66_985_530
