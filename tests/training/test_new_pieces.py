"""`tokenizer.extend`: a trained model's vocabulary grows by the pieces of a new language."""

import json
import random
import shutil

import numpy as np
import pytest
import sentencepiece
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models

from data_prep.errors import InputError
from data_prep.objectives.autoregressive import NextToken
from data_prep.readers.sources import find_sources
from data_prep.settings import DataSettings, TokenizerSettings
from data_prep.tokenizer import extend
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.encoder import load_encoder
from data_prep.tokenizer.train import train_draft
from tests.support import words
from tests.training.commands import QUICK
from tests.training.test_gguf import SHAPE, exported, llama, needs_llama_cpp

WORDS = "über die Brücke ging ein müder Müller, mit seinem großen Esel. мост река 12 </s>".split()  # noqa: SIM905


def language(seed, count=40):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=60)) for _ in range(count)]


UNSEEN = language(1, 1)[0] + "\n  Mühle a class 日本 "


def tokenizer_of(kind, corpus, texts, tmp_path):
    if kind in ("unigram", "bpe", "byte_bpe"):
        data = DataSettings(input=str(corpus), max_documents=20)
        settings = TokenizerSettings(vocab_size=500, algorithm=kind, may_be_smaller=True)
        return train_draft(find_sources(data, "out", print), data, settings)
    # SentencePiece's own defaults: a space before the text, and no bytes for unknown letters.
    lines = (line for text in texts[:20] for line in text.splitlines())
    keys = {"model_type": kind.split()[1], "vocab_size": 300, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=tmp_path / "m", **keys
    )
    return tokenizers.from_path(str(tmp_path / "m.model"))


@pytest.mark.parametrize("kind", ["unigram", "bpe", "byte_bpe", "stock unigram", "stock bpe"])
def test_the_new_language_gets_shorter_and_old_ids_stay(kind, corpus, texts, tmp_path):
    draft = tokenizer_of(kind, corpus, texts, tmp_path)
    draft.pipeline.add_tokens(["<e1>"])  # its id lies beyond the model's own
    old = draft.pipeline.get_vocab()
    extend.check(draft, "it")
    new = extend.extended(draft, language(0), 30)
    assert new.pipeline.to_str() == extend.extended(draft, language(0), 30).pipeline.to_str()

    tokenizers.save(new, NextToken(), folder := str(tmp_path / "run"), "test")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert old.items() <= theirs.get_vocab().items()
    assert sorted(theirs.get_vocab().values()) == list(range(len(old) + 30))
    ids = load_encoder(folder).encode(UNSEEN + "<e1>").tolist()
    assert ids == theirs.encode(UNSEEN + "<e1>", split_special_tokens=True)
    assert ids[-1] == old["<e1>"] and theirs.eos_token_id not in ids
    before, unknown = draft.pipeline.encode(UNSEEN).ids, theirs.unk_token_id
    if kind.startswith("stock"):  # a whole unknown word was one token
        assert len(ids) < len(before) and ids.count(unknown) < before.count(unknown) / 4
    else:
        assert len(ids) < 0.7 * len(before)
        assert theirs.decode(ids[:-1]) == UNSEEN
        for index, parts in extend.replaced(new.pipeline, draft.pipeline).items():
            assert theirs.decode([index]) == draft.pipeline.decode(parts)


def test_a_text_that_repeats_little_gives_fewer_pieces(pieces):
    draft = tokenizers.from_pieces(pieces)
    assert extend.extended(draft, ["Brücke"], 50).pipeline.get_vocab() == draft.pipeline.get_vocab()
    new = extend.extended(draft, ["Brücke"] * 9, 50).pipeline
    assert new.encode("Brücke").tokens == ["Brücke"] and new.get_vocab_size() < 600 + 10


def test_word_pieces_are_refused():
    draft = tokenizers.Draft(Tokenizer(models.WordPiece({"[UNK]": 0})), {})
    with pytest.raises(InputError, match="that of bert is another kind of WordPiece"):
        extend.check(draft, "bert")


def keys_of(commands, model, **more):
    corpus = commands.file([{"text": text} for text in language(0)])
    given = {"model.init": model, "data.input": corpus, "tokenizer.extend": 40, "data.seq_len": 32}
    given |= {"train.steps": 2, "train.batch_size": 4, "train.lr": 0, "out": commands.path()}
    return QUICK | given | more


def test_a_new_row_starts_from_the_pieces_that_it_replaces_and_learns_faster(commands):
    source = commands.model("qwen3", **SHAPE | {"model.tied": False})
    old, weights = (
        transformers.AutoTokenizer.from_pretrained(source),
        load_file(source / "model.safetensors"),
    )
    keys = keys_of(commands, source)
    planned = commands.json("plan", "qwen3-tiny", *words(keys))
    commands("prepare", "qwen3-tiny", *words(keys))
    again = keys | {"data.input": None, "data.prepared": keys["out"], "out": commands.path()}
    one_step = {"train.steps": 1, "train.lr": 1e-4, "train.decay": "constant", "train.eps": 1e-12}
    split = {"cluster.workers": 4, "cluster.tensor_parallel": 2, "train.zero": 3}
    twin = commands.json("run", "qwen3-tiny", *words(again | one_step | split))
    assert "before" not in twin  # that would not be the source's loss
    other = words(again | {"tokenizer.extend": 41, "out": commands.path()})
    assert "was not made with" in commands("run", "qwen3-tiny", *other, status=2).stderr

    shutil.rmtree(source)  # the run has its own copy
    model = commands.json("train", keys["out"] / "recipe.yaml")["model"]
    new = transformers.AutoTokenizer.from_pretrained(model)
    assert len(new) == len(old) + 40 == planned["vocabulary"]
    found, stepped = (load_file(f"{each}/model.safetensors") for each in (model, twin["model"]))
    tables = "model.embed_tokens.weight", "lm_head.weight"
    for name in tables:
        texts = (new.decode([index]) for index in range(len(old), len(new)))
        added = [weights[name][old.encode(text)].mean(0) for text in texts]
        np.testing.assert_allclose(found[name], [*weights[name], *added], atol=1e-6)
        steps = np.split(abs(stepped[name] - found[name]), [len(old)])
        # Adam's first step is as long as its rate.
        assert [each.max() for each in steps] == pytest.approx([1e-4, 3e-3], rel=0.02)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["bpe", "byte_bpe"])
def test_llama_cpp_gives_the_ids_of_training(commands, kind, corpus, texts, tmp_path):
    tokenizers.save(
        tokenizer_of(kind, corpus, texts, tmp_path), NextToken(), str(tmp_path / "t"), "test"
    )
    keys = keys_of(commands, None, **{"tokenizer.path": tmp_path / "t"})
    result = commands.json("run", "qwen3-tiny", *words(keys))
    options = "--ids", "--stdin", "--no-escape", "--no-parse-special"
    found = llama("tokenize", exported(commands, result["model"]), *options, text=UNSEEN)
    ids = load_encoder(f"{result['out']}/tokenizer").encode(UNSEEN).tolist()
    assert json.loads(found) == ids and max(ids) >= 500


def test_it_needs_a_tokenizer_that_no_teacher_shares(commands):
    taught = {"teacher": commands.model("qwen3")}
    for keys, cause in ({}, "needs model.init"), (taught, "the teacher does not know"):
        given = words(keys_of(commands, None, **keys))
        assert cause in commands("run", "qwen3-tiny", *given, status=2).stderr
