"""ONNX files in onnxruntime, beside the `transformers` models that they were made from."""

import json

import numpy as np
import onnxruntime
import pytest
import transformers
from pytest import approx

from data_prep.cleaning import Cleaning
from data_prep.settings import DataSettings
from tests.training.commands import examples
from tests.training.without_deepspeed import one_pass

STILL = {"train.steps": 1, "train.batch_size": 6, "data.seq_len": 48}
TEXTS = ["the name", "a class is the type of an object, and a function is an object too " * 2]


@pytest.mark.parametrize(
    ("family", "task", "stock", "outputs"),
    [
        ("bert", "qa", "QuestionAnswering", ["start_logits", "end_logits"]),
        ("modernbert", "tag", "TokenClassification", ["logits"]),
        ("albert", "classify", "SequenceClassification", ["logits"]),
        ("roberta", None, "MaskedLM", ["logits"]),
    ],
)
def test_any_batch_gives_the_models_outputs(commands, family, task, stock, outputs):
    layers = 2 if family in ("modernbert", "albert") else 1  # theirs differ, or share weights
    model, keys = commands.model(family, **{"model.layers": layers}), []
    if task:
        file = commands.file(examples(task, 12))
        tuned = one_pass(commands.finetune, task, model, file, STILL).result
        model, keys = tuned["model"], [f"data.valid={file}"]
    figures = commands.json("export", model, "--format=onnx", "--to", to := commands.path(), *keys)
    if task:
        scores = figures["onnx"]["scores"]
        assert scores == figures["original"]["scores"] and scores["f1"] == tuned["scores"]["f1"]

    session = onnxruntime.InferenceSession(to / "model.onnx")
    original = getattr(transformers, f"AutoModelFor{stock}").from_pretrained(model)
    for texts in (TEXTS, TEXTS[:1]):
        inputs = transformers.AutoTokenizer.from_pretrained(to)(texts, padding=True)
        found = session.run(outputs, {name: np.array(ids) for name, ids in inputs.items()})
        expected = original(**inputs.convert_to_tensors("pt"))
        real = inputs["attention_mask"].numpy() > 0 if found[0].shape[1] > 2 else ...
        for name, array in zip(outputs, found, strict=True):
            assert array[real] == approx(expected[name].detach().numpy()[real], abs=1e-3)
    if task == "classify":  # the folder serves as a rule
        rule, scores = {"name": "classifier", "model": str(to), "label": "object"}, []
        Cleaning(DataSettings(filters=[rule]))(TEXTS[0], scored=scores.append)
        assert scores[0].score == approx(expected.logits.softmax(1)[0, 1].item(), abs=1e-4)


def test_eight_bits_make_a_smaller_file_that_chooses_alike(commands):
    file = commands.file(examples("choice", 12))
    model = commands.model("distilbert", rough=False, **{"model.hidden": 192, "model.layers": 1})
    tuned = one_pass(commands.finetune, "choice", model, file, STILL).result["out"]
    options = "--format=onnx", "--int8", "--step=1", f"--to={commands.path()}"
    figures = commands.json("export", tuned, *options, f"data.valid={file}")
    assert figures["onnx"]["bytes"] < 0.4 * figures["original"]["bytes"]
    assert 0 < figures["error"] < 0.05 and "accuracy" in figures["onnx"]["scores"]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", ["--format=onnx"], "takes BERT"),
        ("bert", ["--format=gguf"], "takes Llama"),
        ("bert", ["--format=onnx", "data.valid=a.csv"], "not fine-tuned"),
        ("bert", ["--int8"], "needs --format"),
    ],
)
def test_what_cannot_be_exported_leaves_no_folder(commands, family, options, message):
    to = commands.path()
    said = commands("export", commands.model(family), "--to", to, *options, status=2)
    assert message in said.stderr and not to.exists()


def test_the_tokenizer_gives_the_graphs_inputs_whatever_its_class_does(commands):
    model = commands.model("bert", **{"model.layers": 1})
    config = json.loads((model / "tokenizer_config.json").read_text())
    del config["model_input_names"]  # as with a BERT that has XLM-R's tokenizer
    (model / "tokenizer_config.json").write_text(json.dumps(config | {"padding_side": "left"}))
    assert "token_type_ids" not in transformers.AutoTokenizer.from_pretrained(model)("the")
    commands("export", model, "--format=onnx", "--to", to := commands.path())
    inputs = documented_inputs(to, [*TEXTS, "the name " * 500])
    [logits] = onnxruntime.InferenceSession(to / "model.onnx").run(None, inputs)
    assert logits.shape[1] == config["model_max_length"] and inputs["attention_mask"][:, 0].all()


@pytest.mark.hub
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_a_published_embedder_gives_the_librarys_vectors(commands, name):
    from sentence_transformers import SentenceTransformer

    name, texts = (
        f"sentence-transformers/{name}",
        [*TEXTS, "Ação  já!", "Fog. " * 200 + "Sun " * 99],
    )
    commands("export", name, "--format=onnx", "--to", to := commands.path())
    session = onnxruntime.InferenceSession(to / "model.onnx")
    found, _ = session.run(None, documented_inputs(to, texts))
    assert found == approx(SentenceTransformer(name).encode(texts), abs=1e-4)


def documented_inputs(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return dict(tokenizer(texts, padding=True, truncation=True, return_tensors="np"))


def test_what_only_our_families_do_is_refused_by_name(commands):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 50}
    config = transformers.ElectraConfig(num_hidden_layers=1, embedding_size=8, **sizes)
    transformers.ElectraForMaskedLM(config).save_pretrained(model := commands.path())
    for kind in ("onnx", "gguf"):
        said = commands("export", model, f"--format={kind}", "--to", commands.path(), status=2)
        assert f"is a transformers model, and --format {kind} takes" in said.stderr
    file, to = commands.file([{"text": "a", "label": "b"}]), f"{commands.path()}.jsonl"
    for words in (["predict", model, file, "--to", to], ["eval", "classify", model, file]):
        assert "has the architecture 'electra'" in commands(*words, status=2).stderr
