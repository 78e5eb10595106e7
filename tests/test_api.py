"""`import lacuna`, on what a Python program has in memory."""

import io
import json

import datasets
import numpy as np
import pandas
import pyarrow.parquet
import pytest
import transformers
from pytest import approx

import lacuna
from tests.support import ROOT

TUNED = ROOT / "tests/formats/v2/finished-task"
TEXTS = ["Samu nibuto nidi lu", "Lutoma nu da"]


def test_wrong_input_raises_with_its_cause(tmp_path):
    with pytest.raises(lacuna.InputError, match=r"ação 🙂.* does not exist"):
        lacuna.run("gpt2-tiny", {"data.input": [tmp_path / "ação 🙂"], "seed": np.int64(3)})


@pytest.fixture
def here(commands):
    """Spares the start of a process, which the other tests have."""
    with commands.serving_the_api():
        yield


@pytest.fixture(scope="module")
def classified():
    return transformers.pipeline("text-classification", str(TUNED / "model"))(TEXTS)


def test_a_data_frame_is_labelled_even_if_a_column_mixes_types(here, classified):
    frame = pandas.DataFrame({"n": [7, "b"], "text": TEXTS}, index=[5, 3])
    found = lacuna.predict(TUNED, frame)
    assert [list(each)[:3] for each in found] == [["n", "text", "prediction"]] * 2
    assert [each["n"] for each in found] == [7, "b"]
    assert [each["probability"] for each in found] == approx(
        [each["score"] for each in classified], abs=1e-4
    )


def test_a_datasets_object_is_scored_by_its_labels_names(here, classified):
    labels = datasets.ClassLabel(names=["odd", "even"])  # the model has them the other way round
    columns = {"text": TEXTS, "label": [labels.str2int(each["label"]) for each in classified]}
    data = datasets.Dataset.from_dict(columns).cast_column("label", labels)
    assert lacuna.evaluate("classify", TUNED, data)["accuracy"] == 100


def test_a_list_is_embedded(here):
    inputs = transformers.AutoTokenizer.from_pretrained(TUNED / "model")(
        TEXTS[1], return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(TUNED / "model")(**inputs).last_hidden_state
    assert lacuna.embed(TUNED, TEXTS)[1] == approx(states[0].mean(0).tolist(), abs=1e-4)


def test_a_text_that_looks_like_an_option_stays_text_at_any_length():
    assert lacuna.generate(TUNED, "--help \0" * 30_000) in ("even", "odd")


def test_a_step_is_exported(here, tmp_path):
    assert lacuna.export(TUNED, tmp_path / "m", step=(8,))["step"] == 8
    assert transformers.AutoConfig.from_pretrained(tmp_path / "m").id2label[0] == "even"


def test_a_recipe_may_be_a_dict():
    plan = lacuna.plan({"extends": "gpt2-small", "model": {"layers": 1}}, {"model.layers": 2})
    assert (
        plan["parameters"]
        == transformers.GPT2Model(transformers.GPT2Config(n_layer=2)).num_parameters()
    )


def test_a_table_is_stored_by_its_rows():
    records = [{"n": 7, "text": "a"}, {"n": None, "text": "b"}]
    _, lines = lacuna._serialised(pyarrow.Table.from_pylist(records))
    assert list(map(json.loads, lines.splitlines())) == records
    _, content = lacuna._serialised(pandas.DataFrame(records, index=[5, 3]))
    assert pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist() == records


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lacuna.generate(TUNED, TEXTS), "one text"),
        (lambda: lacuna.generate(TUNED, "a", max_new_tokens=0), "max-new-tokens"),
        (lambda: lacuna.embed(TUNED, 7), "cannot be int"),
        (lambda: lacuna.embed(TUNED, pandas.DataFrame([[1, 2]], columns=["a", "a"])), "table"),
        (lambda: lacuna.finetune("tag", TUNED, "a", None, {"out": "a"}, out="b"), "out is given"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(lacuna.InputError, match=message):
        call()
