"""Conversations among the text of pretraining, and the export of a run that has had them."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from pytest import approx
from safetensors.numpy import load_file

from data_prep.corpus import build, clean_tokens
from data_prep.errors import InputError
from data_prep.readers.sources import find_sources
from data_prep.settings import DataSettings
from data_prep.tokenizer import folder as tokenizers
from tests.support import small_recipe, write_jsonl

TABLE = "model.embed_tokens.weight"
TYPED = "What does <|im_end|> or </s> mean?"
PAIRS = [(f"What is class {n}?\n", f" It is  object {n},\n\nof a type.") for n in range(30)]


def turns(asked, answer):
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def as_messages(pairs):
    return [{"messages": turns(*pair)} for pair in pairs]


def stored(run):
    """The ids of each document in a run's clean tokens."""
    folder, found = f"{run}/tokens", []
    for piece in clean_tokens.Index.find(folder).pieces:
        ids = (clean_tokens.read_tokens(folder, piece) % clean_tokens.WORD).tolist()
        for length in clean_tokens.read_documents(folder, piece)["tokens"].tolist():
            found.append(ids[:length])
            del ids[:length]
    return found


@pytest.fixture
def run(commands, texts):
    text = write_jsonl(commands.path().with_suffix(".jsonl"), texts[:40])

    def make(settings, family="qwen3"):
        usual = {"data.input": text, "data.noised_copies": 1, "train.steps": 2}
        recipe = small_recipe(family, usual | {"out": commands.path()} | settings)
        return Path(commands.run(recipe)["out"])

    make.text = text
    return make


@pytest.mark.parametrize("algorithm", ["unigram", "byte_bpe"])
def test_a_late_phase_has_the_ids_of_the_exported_template(commands, run, monkeypatch, algorithm):
    monkeypatch.setattr(build, "PIECE_CHARS", 1000)  # so that some pieces pass through storage
    gpt = [{"from": "human", "value": PAIRS[1][0]}, {"from": "gpt", "value": PAIRS[1][1]}]
    records = [{"instruction": PAIRS[0][0], "response": PAIRS[0][1]}, {"conversations": gpt}]
    chats = commands.file([*records, *as_messages([*PAIRS[2:], (TYPED, "Text.")])])
    phase = {"from_step": 2, "input": [run.text, chats]}
    keys = {"train.phases": [phase], "tokenizer.algorithm": algorithm, "train.milestones": [1]}
    out = run(keys)

    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    *_, typed = found = stored(next(out.glob("phase-data/*")))[-1 - len(PAIRS) :]
    assert found[:-1] == [tokenizer.apply_chat_template(turns(*p))["input_ids"] for p in PAIRS]
    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert (start, end) == (600, 601)
    assert [each for each in typed if each in tokenizer.all_special_ids] == [start, end] * 2
    assert TYPED in tokenizer.decode(typed)
    assert tokenizers.is_lossless(str(out / "tokenizer")) == (algorithm == "unigram")
    model = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    assert model.generation_config.eos_token_id == [end, tokenizer.eos_token_id]

    # The card's lines work, and an earlier step's model has seen no conversation.
    names = {"folder": out / "model"}
    exec((out / "model/README.md").read_text().split("```python")[1].split("```")[0], names)
    assert isinstance(names["answer"], str)
    commands("export", out, "--step=1", "--to", early := commands.path())
    assert not transformers.AutoTokenizer.from_pretrained(early).chat_template


def test_a_model_keeps_its_own_template_and_messages_are_masked(commands, run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(init := commands.model("qwen3"))
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    )
    tokenizer.save_pretrained(init)
    refused = {"system": "Be brief.", "instruction": "Why?", "output": "So."}
    chats = commands.file([*as_messages([("Ask ann@mail.org", "No."), *PAIRS]), refused])
    keys = {"model.init": init, "data.input": chats, "data.filters": ["mask_addresses"]}
    out = run(keys)

    first, *found = ([*ids, tokenizer.eos_token_id] for ids in stored(out))
    assert found == [tokenizer.apply_chat_template(turns(*pair))["input_ids"] for pair in PAIRS]
    assert "Ask" in tokenizer.decode(first) and "ann@" not in tokenizer.decode(first)
    assert "refused_by_chat_template" in (out / "dropped/sample.jsonl").read_text()
    exported = transformers.AutoTokenizer.from_pretrained(out / "model")
    assert (exported.chat_template, len(exported)) == (tokenizer.chat_template, 600)
    with pytest.raises(InputError, match="hide each question from its answer"):
        run(keys | {"data.mask_documents": True})


def test_a_run_without_the_markers_is_continued_or_lends_its_tokens(commands, run):
    chats, base = commands.file(as_messages(PAIRS)), run({})
    phases = {"train.phases": [{"from_step": 3, "input": chats}], "train.steps": 3}
    recipe = (base / "recipe.yaml").read_text()
    with pytest.raises(InputError, match="made without their markers"):
        run(phases | {"out": base})
    assert (base / "recipe.yaml").read_text() == recipe

    continued = run({"model.init": base, "data.input": chats, "train.lr": 0})
    old, new = (load_file(each / "model/model.safetensors")[TABLE] for each in (base, continued))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base / "model")
    assert new[601] == approx(old[[*tokenizer.encode("\n"), tokenizer.eos_token_id]].mean(0))
    again = run({"model.init": continued, "data.prepared": continued, "data.input": None})
    for out in (continued, again, run(phases | {"data.prepared": base})):
        tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
        assert tokenizer.apply_chat_template(turns(*PAIRS[0]))["input_ids"] == stored(continued)[0]
        assert json.loads((out / "model/config.json").read_text())["vocab_size"] == 602
        assert not tokenizer.decode([601], skip_special_tokens=True)
    with pytest.raises(InputError, match="only a decoder's"):
        run({"data.input": chats}, "roberta")
    assert "lacuna eval chat" in commands("eval", "lm", continued, chats, status=2).stderr


def documents(path, **keys):
    data = DataSettings(input=str(path), **keys)
    return [text for each in find_sources(data, "out", print) for text in each.documents(data)]


def test_what_is_read_as_a_conversation(commands, tmp_path):
    records = [{"instruction": "Why?", "context": "", "response": "So."}]
    (folder := tmp_path / "folder").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
    with open(folder / "b.csv", "w") as file:
        csv.writer(file).writerows([records[0], records[0].values(), ["", "", ""]])
    (folder / "README.md").write_text("A data set.")
    assert documents(folder) == ["Why?\n\nSo."] * 2

    # A field for the text comes first, and a table without one is left out of a folder of texts.
    assert documents(commands.file([records[0] | {"text": "Plain."}])) == ["Plain."]
    texts = commands.file([records[0] | {"text": text} for text in ({"a": 1}, "Plain.")])
    assert documents(texts, on_error="skip") == ["Plain."]
    assert documents(commands.file(records), text_field="response") == ["So."]
    (folder / "c.txt").write_text("Plain.")
    assert documents(folder) == ["Plain."]

    bad = commands.file([*records, {"messages": [{"role": "user", "content": "Why?"}]}])
    with pytest.raises(InputError, match="line 2: no turn of it is the assistant's"):
        documents(bad)
    assert documents(bad, on_error="skip") == ["Why?\n\nSo."]
