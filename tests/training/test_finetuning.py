"""Fine-tuning and scoring, beside the `transformers` classes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from safetensors.numpy import load_file

from data_prep.errors import InputError
from pipeline.report import examples as inspecting
from pipeline.report import page
from pipeline.run.folder import RunFolder
from tests.training.commands import column, examples, lines
from training.architecture import learns_first
from training.families import FAMILIES
from training.inference.generate import generate

STILL = {"train.steps": 1, "train.lr": 0, "train.batch_size": 6, "data.seq_len": 48}
LEARN = {"train.steps": 60, "train.lr": 3e-3, "train.batch_size": 16, "data.seq_len": 48}
OWN_CLASS = [name for name in FAMILIES if name != "mass"]


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def judged(task, record, model, tokenizer):
    """One record's summed loss, its targets and its prediction, from `transformers` alone."""
    names = model.config.label2id

    def encoded(*texts):
        return tokenizer(*texts, return_tensors="pt", padding=True)

    if task == "choice":
        asked = [f"{record['question']} {option}" for option in record["options"]]
        batch = encoded([record["article"]] * len(asked), asked)
        if "MultipleChoice" in type(model).__name__:
            batch = {name: tensor[None] for name, tensor in batch.items()}
        odds = model(**batch).logits.flatten().log_softmax(0)
        return -odds["ABCD".index(record["answer"])], 1, "ABCD"[odds.argmax()]
    if task == "tag":
        batch = encoded(text := " ".join(record["tokens"]))
        starts = [0, *(place + 1 for place, char in enumerate(text) if char == " ")]
        odds = model(**batch).logits[0, [batch.char_to_token(s) for s in starts]].log_softmax(1)
        loss = -sum(row[names[tag]] for row, tag in zip(odds, record["tags"], strict=True))
        return loss, len(odds), [model.config.id2label[int(row.argmax())] for row in odds]
    if task == "qa":
        batch, [answer] = encoded(record["question"], record["context"]), record["answers"]
        edges = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
        start, end = (torch.tensor([batch.char_to_token(0, edge, 1)]) for edge in edges)
        output = model(**batch, start_positions=start, end_positions=end)
        inside = [place for place, text in enumerate(batch.sequence_ids()) if text == 1]
        first, last = max(
            ((a, b) for a in inside for b in inside if a <= b),
            key=lambda span: output.start_logits[0, span[0]] + output.end_logits[0, span[1]],
        )
        span = batch.token_to_chars(first).start, batch.token_to_chars(last).end
        return output.loss, 1, record["context"][slice(*span)].strip()
    batch = encoded(*(record[key] for key in ("text", "premise", "hypothesis") if key in record))
    if task == "regression":
        output = model(**batch, labels=torch.tensor([record["label"]]))
        return output.loss, 1, approx(output.logits.item(), abs=1e-4)
    if task == "multi":
        output = model(
            **batch, labels=torch.tensor([[float(n in record["labels"]) for n in names]])
        )
        return output.loss, 1, [name for name in names if output.logits[0, names[name]] > 0]
    output = model(**batch, labels=torch.tensor([names[record["label"]]]))
    return output.loss, 1, model.config.id2label[int(output.logits.argmax())]


@pytest.mark.parametrize(
    ("family", "task"),
    [
        *((f, t) for f in OWN_CLASS for t in ("pair", "tag", "qa", "choice")),
        *(("bert", "multi"), ("roberta", "regression"), ("mass", "classify")),
    ],
)
def test_loss_gradient_and_predictions_are_those_of_transformers(commands, family, task):
    name = task if task in ("tag", "qa", "choice") else "classify"
    file = commands.file(records := examples(task, 6))
    result = commands.finetune(name, commands.model(family), file, STILL)
    predicted = [each["prediction"] for each in lines(f"{result['out']}/predictions.jsonl")]
    assert result["scores"]["examples"] == len(predicted) == 6
    if (family, task) in (("gpt1", "tag"), ("gpt1", "qa"), ("bart", "tag")):
        assert "No `transformers` class" in Path(result["model"], "README.md").read_text()
        return
    model, tokenizer = load(result["model"])
    losses, counts, theirs = zip(*(judged(task, r, model, tokenizer) for r in records), strict=True)
    (loss := sum(losses) / sum(counts)).backward()
    assert predicted == list(theirs)
    assert [result["loss"], result["valid_loss"]] == approx([loss.item()] * 2, abs=1e-4)
    if family != "gpt3":  # whose class holds Q at another scale
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(grads).item()
        assert column(result, "grad_norm") == approx([norm], rel=1e-3)


@pytest.mark.parametrize(
    ("family", "task"),
    [("gpt1", "summarize"), ("gpt3", "summarize"), ("bart", "summarize"), ("mass", "translate")],
)
def test_written_text_is_that_of_transformers(commands, family, task):
    file = commands.file(records := examples(task, 6))
    settings = STILL | {"task.beams": 3, "task.target_len": 16, "task.languages": ["de", "en"]}
    result = commands.finetune(task, commands.model(family), file, settings)
    model, tokenizer = load(result["model"])
    predicted, total, count = lines(f"{result['out']}/predictions.jsonl"), 0, 0
    for record, ours in zip(records, predicted, strict=True):
        batch = tokenizer(record["source"], return_tensors="pt")
        target = tokenizer(record["target"], add_special_tokens=False)["input_ids"]
        target, skip = [*[0] * (family == "bart"), *target, 2], 0
        if "gpt" in family:
            skip, ids = len(source := batch["input_ids"][0].tolist()), [*source, *target]
            loss = model(torch.tensor([ids]), labels=torch.tensor([[-100] * skip + target])).loss
            assert tokenizer.decode([source[0], source[-1]]) == "<start><delimiter>"
        else:
            loss = model(**batch, labels=torch.tensor([target])).loss
        total, count = total + loss.item() * len(target), count + len(target)
        written = model.generate(**batch)[0, skip:]
        assert ours["prediction"] == tokenizer.decode(written, skip_special_tokens=True).strip()
    assert result["loss"] == approx(total / count, abs=1e-4)
    assert len({each["prediction"] for each in predicted}) > 1 or family != "gpt3"
    if family == "mass":
        starts = [batch["input_ids"][0, 0], model.config.decoder_start_token_id]
        assert tokenizer.decode(starts) == "<lang:de><lang:en>"


@pytest.mark.parametrize(
    ("family", "task", "measure"),
    [
        ("distilbert", "classify", "accuracy"),
        ("bart", "tag", "f1"),
        ("gpt1", "qa", "exact_match"),
        ("bert", "choice", "accuracy"),
        ("gpt2", "summarize", "rougeL"),
    ],
)
def test_a_task_is_learnt(commands, family, task, measure):
    train, valid = commands.file(examples(task, 200)), commands.file(examples(task, 101, seed=1))
    settings = LEARN | {"data.valid": valid, "train.steps": 100}
    result = commands.finetune(task, commands.model(family, rough=False), train, settings)
    assert result["scores"][measure] > 85
    assert commands.eval(task, result["out"], valid)[0] == result["scores"]
    folder = RunFolder.at(result["out"])
    assert inspecting.marked(folder, inspecting.examples(folder, 1))[0]["target"]
    assert f"{result['scores'][measure]:.2f}" in Path(page.write([folder.url], None)).read_text()


@pytest.mark.parametrize(
    ("family", "task", "zero"),
    [("xlnet", "qa", 2), ("albert", "choice", 3), ("bert", "tag", 1), ("gpt2", "classify", 0)],
)
def test_any_split_and_stop_learns_the_same(commands, family, task, zero):
    model, file = commands.model(family), commands.file(examples(task, 101))
    settings = {"train.steps": 6, "train.batch_size": 3, "data.seq_len": 48}
    alone = commands.finetune(task, model, file, settings)
    settings |= {"cluster.workers": 2, "train.zero": zero, "train.micro_batch_size": 1}
    settings |= {"out": commands.path()}
    assert not commands.finetune(task, model, file, settings | {"train.stop_at": 3})["model"]
    model.rename(model.with_name("gone"))
    file.unlink()
    split = commands.finetune(task, model, file, settings)
    assert column(split, "batch") == column(alone, "batch")
    assert column(split, "loss") == approx(column(alone, "loss"), abs=1e-4)
    ours, theirs = (lines(f"{result['out']}/predictions.jsonl") for result in (split, alone))
    assert len(ours) == 101
    assert [each["prediction"] for each in ours] == [each["prediction"] for each in theirs]


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_a_new_source_encoder_learns_in_two_steps(commands, zero):
    records = [r | {"source": r["source"].upper()} for r in examples("translate", 40)]
    settings = {"train.steps": 4, "train.checkpoint_every": 1, "train.keep_checkpoints": 4}
    settings |= {"train.batch_size": 5, "cluster.workers": 2, "train.zero": zero}
    settings |= {"task.source_vocab_size": 300, "task.target_len": 12, "data.seq_len": 32}
    result = commands.finetune(
        "translate", commands.model("bart"), commands.file(records), settings
    )
    run = RunFolder.at(result["out"])
    first, second, third = (run.checkpoint(step).weights() for step in (1, 2, 3))
    moved = {name for name in first if not np.array_equal(first[name], second[name])}
    assert moved == set(filter(learns_first, first))
    assert {"source_tokens", "encoder_positions", "encoder.0.self_qkv_weight"} < moved
    assert not moved & {"tokens", "encoder.0.self_out_weight", "encoder.1.self_qkv_weight"}
    assert not any(np.array_equal(second[name], third[name]) for name in first)
    [found, *_] = lines(run / "predictions.jsonl")
    assert generate(run.url, records[0]["source"], None, 0, 0) == found["prediction"]
    with pytest.raises(ValueError, match="source_encoder"):
        transformers.AutoModelForSeq2SeqLM.from_pretrained(result["model"])


def test_labels_keep_their_names_and_unknown_ones_are_named(commands):
    records, model = examples("classify", 20), commands.model("bert")
    train, backwards = (
        commands.file(sorted(records, key=lambda r: r["label"], reverse=back)) for back in (0, 1)
    )
    result = commands.finetune("classify", model, backwards, STILL | {"data.valid": train})
    config = json.loads(Path(result["model"], "config.json").read_text())
    assert config["id2label"] == {"0": "class", "1": "object"}
    numbered = commands.file([r | {"label": int(r["label"] == "object")} for r in records])
    for file in (backwards, numbered):
        assert commands.eval("classify", result["out"], file)[0] == result["scores"]
    unlabelled = commands.file([{"text": "the " * 99, "id": 7}])
    scores, [found] = commands.eval("classify", result["out"], unlabelled)
    assert (scores, found["id"]) == ({"examples": 1, "cut": 1}, 7)
    assert generate(result["out"], "the " * 99, None, 0, 0) == found["prediction"]

    again = commands.finetune("classify", result["out"], numbered, STILL)
    heads = (
        load_file(f"{r['model']}/model.safetensors")["classifier.weight"] for r in (result, again)
    )
    assert np.array_equal(*heads) and again["scores"] == result["scores"]

    wrong = commands.file([records[0], {"text": "a", "label": "other"}])
    with pytest.raises(InputError, match=f"{wrong.name}, line 2: unknown label 'other'"):
        commands.eval("classify", result["out"], wrong)
    with pytest.raises(InputError, match=f"{wrong.name}, line 2: unknown label 'other'"):
        commands.finetune("classify", model, train, {"data.valid": wrong, "out": model / "no"})
    assert not (model / "no").exists()
    with pytest.raises(InputError, match="fine-tuned for classify"):
        commands.eval("tag", result["out"], commands.file(examples("tag", 1)))
    with pytest.raises(InputError, match="cannot summarize"):
        commands.finetune("summarize", model, train)


def test_epochs_a_holdout_and_a_random_start(commands):
    model, file = commands.model("bert"), commands.file(examples("classify", 50))
    settings = {"data.valid": None, "train.batch_size": 10, "model.reset": True, "train.lr": 0}
    settings |= {"out": commands.path()}
    result = commands.finetune("classify", model, file, settings)
    assert (result["step"], result["scores"]["examples"]) == (14, 5)  # 3 × 45 / 10
    assert RunFolder.at(result["out"]).checkpoint(14).weight("tokens").std() == approx(
        0.02, rel=0.05
    )
    assert commands.finetune("classify", model, file, settings | {"task.epochs": 5})["step"] == 23


def test_a_question_without_an_answer_gets_none(commands):
    records = examples("qa", 200)
    for record in records[::3]:
        record |= {
            "context": record["context"].replace(record["answers"][0]["text"], "is"),
            "answers": [],
        }
    model, file = commands.model("bert", rough=False), commands.file(records)
    result = commands.finetune("qa", model, file, LEARN | {"train.steps": 100})
    assert result["scores"]["exact_match"] > 90
    long = {"question": "what", "context": "the name is " * 30 + "the object is" + " the name" * 30}
    file = commands.file([long, {"question": "what", "context": "the name is"}])
    assert [p["prediction"] for p in commands.eval("qa", result["out"], file)[1]] == ["object", ""]


def test_a_part_of_the_file_keeps_all_of_its_labels(commands):
    file = commands.file([{"text": "the name", "label": label} for label in "abcd" * 2])
    result = commands.finetune("classify", commands.model("bert"), file, {"data.max_documents": 2})
    config = transformers.AutoConfig.from_pretrained(result["model"])
    assert list(config.id2label.values()) == list("abcd")


@pytest.mark.hub
def test_beam_search_with_published_weights(commands, texts):
    name, text = "facebook/bart-large-cnn", " ".join(texts)[:1500]
    model, tokenizer = (
        kind.from_pretrained(name)
        for kind in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer)
    )
    theirs = model.generate(**tokenizer(text, return_tensors="pt"))[0]
    [ours] = commands.eval("summarize", name, commands.file([{"source": text}]))[1]
    assert ours["prediction"] == tokenizer.decode(theirs, skip_special_tokens=True).strip()
