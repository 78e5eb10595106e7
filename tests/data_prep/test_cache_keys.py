"""Stored work is reused while all that it was made from is unchanged, and only then."""

import shutil

import pytest

from data_prep import cache_keys, cache_keys_v1
from data_prep.objectives.bart import Denoising
from data_prep.objectives.base import Vocabulary
from data_prep.objectives.causal import NextToken
from data_prep.objectives.masked import FullSentences
from data_prep.objectives.mass import MaskedSpan
from data_prep.objectives.pairs import NextSentence, SentenceOrder
from data_prep.objectives.permutation import Permutation
from data_prep.readers.sources import Source
from data_prep.settings import DataSettings, TokenizerSettings
from data_prep.shards.tars import read_block
from data_prep.tokenizer import folder as tokenizers
from pipeline.display import Display
from pipeline.resolve.settings import Preparation
from pipeline.run.folder import RunFolder
from pipeline.stages import prepare as stage
from tests.support import ROOT, job_for, prepare, small_recipe, write_jsonl

SOURCES = [Source("/a'é.txt", 9, "1.5"), Source("s3://b/c.jsonl", 7, '"tag"', 3, 1, (4, 8))]
VOCABULARY = Vocabulary(320, (0, 1, 2, 3, 4), 2, 0, 1, 3, 4)
UNUSUAL = {"input": ["a", {"path": "b", "weight": 2}], "quotes": False, "max_repetition": 1}
UNUSUAL |= {"dedup": "near", "exclude": ["e"]}


def shards_inputs(objective):
    return cache_keys.of_shards("key", DataSettings(), None, objective, 5, VOCABULARY)


def corpus_inputs(data):
    return (
        cache_keys.of_tokenizer(TokenizerSettings(vocab_size=320), Denoising(), SOURCES, data),
        cache_keys.of_tokens(SOURCES, SOURCES[:1], data, ["en"], 5, "abc"),
    )


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({}, ("a90fed2353337a19", "53832428be2c0174")),
        (UNUSUAL, ("8a94a034e32710b9", "7957f7bc6f9de2e4")),
    ],
)
def test_the_first_releases_keys_of_tokenizers_and_tokens(settings, keys):
    tokenizer, tokens = corpus_inputs(DataSettings(**settings))
    assert (cache_keys_v1.tokenizer_key(tokenizer), cache_keys_v1.tokens_key(tokens)) == keys


@pytest.mark.parametrize(
    ("objective", "key"),
    [
        (Denoising(permute=1, mask=0.1), "b7afa0325f3964c2"),
        (NextToken(), "50278d86d33d19d8"),
        (FullSentences(), "fdce4e7bca278c26"),
        (MaskedSpan(languages=["en", "pt"]), "fdb522962f1e0896"),
        (NextSentence(online=True), "3d74e24331dae30d"),
        (SentenceOrder(), "ffc6eaa9996522af"),
        (Permutation(memory=8), "b62f60abc8daf831"),
    ],
)
def test_the_first_releases_keys_of_shards(objective, key):
    assert cache_keys_v1.shards_key(shards_inputs(objective)) == key


def test_today_s_keys():
    inputs = [*corpus_inputs(DataSettings(**UNUSUAL)), shards_inputs(Denoising(mask=0.1))]
    assert list(map(cache_keys.key_of, inputs)) == [
        "3fa5542146ec4635",
        "46c89ec850e13b84",
        "5e8b9b92d43aa24c",
    ]


@pytest.mark.parametrize("key_of", [cache_keys.key_of, cache_keys_v1.shards_key])
def test_a_renamed_class_with_a_new_setting_keeps_its_key_until_that_is_used(key_of):
    class Renamed(Denoising):
        new: int = 0

    today = key_of(shards_inputs(Denoising()))
    assert key_of(shards_inputs(Renamed())) == today != key_of(shards_inputs(Renamed(new=1)))


@pytest.mark.parametrize("by_first_release", [False, True])
@pytest.mark.parametrize("raised", [5000, 1 << 26])
def test_skipped_long_records_are_read_once_the_limit_is_raised(
    tmp_path, texts, pieces, monkeypatch, raised, by_first_release
):
    corpus = write_jsonl(tmp_path / "a.jsonl", [text[:200] for text in texts[:9]] + ["a " * 900])
    settings = {"data.input": corpus, "data.on_error": "skip", "out": tmp_path / "run"}
    with monkeypatch.context() as patch:
        if by_first_release:
            patch.setattr(cache_keys, "key_of", old_key)
        limited = small_recipe("gpt2", settings | {"data.max_record_chars": 1000})
        assert prepare(limited, pieces).documents == 9
    shutil.rmtree(tmp_path / "run/shards")
    again = small_recipe("gpt2", settings | {"data.max_record_chars": raised})
    assert prepare(again, pieces).documents == 10


def old_key(inputs):
    return (cache_keys_v1.shards_key if "tokens" in inputs else cache_keys_v1.tokens_key)(inputs)


def test_a_first_release_s_tokens_serve_if_it_skipped_no_long_record(
    tmp_path, texts, pieces, monkeypatch
):
    corpus = write_jsonl(tmp_path / "a.jsonl", texts[:9])
    corpus.write_text(corpus.read_text() + "{broken\n")
    settings = {"data.input": corpus, "data.on_error": "skip", "out": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr(cache_keys, "key_of", old_key)
        prepare(small_recipe("gpt2", settings), pieces)
    steps = job_for(small_recipe("gpt2", settings), pieces).begin()
    assert [step.name for step in steps] == ["select", "write"]


def test_unfinished_shards_are_made_again_after_the_noiser_is_edited(tmp_path, texts, pieces):
    noiser = tmp_path / "noise.py"
    noiser.write_text("def noise(tokens, vocabulary, rng): return [7]\n")
    settings = {"data.input": write_jsonl(tmp_path / "a.jsonl", texts[:5]), "out": tmp_path / "run"}
    recipe = small_recipe("bart", settings | {"objective.noiser": f"{noiser}:noise"})
    for step in job_for(recipe, pieces).begin():
        for item in step.items():
            step.do(item)
    noiser.write_text("def noise(tokens, vocabulary, rng): return [88]\n")
    shard = prepare(recipe, pieces).train[0][0]
    assert read_block(str(tmp_path / "run/shards"), shard, 0)[0]["input"].tolist() == [0, 88, 2]


def test_the_tokenizer_behind_a_path_is_loaded_again(tmp_path, pieces):
    model, run = tmp_path / "my.model", RunFolder.at(str(tmp_path / "run"))
    preparation = Preparation.of(small_recipe("bart", {"tokenizer.path": model}))

    def size():
        stage.make_tokenizer(preparation, run, [], Display())
        return tokenizers.vocabulary(run.tokenizer).size

    model.write_bytes(pieces)
    assert size() == 600
    shutil.copy(ROOT / "tests/formats/v2/bart/tokenizer" / tokenizers.PIECES, model)
    assert size() == 320
    model.unlink()  # the run has its own copy
    assert size() == 320
