from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from data_prep import seeds
from data_prep.errors import InputError
from data_prep.shards import packing
from data_prep.shards.manifest import Manifest
from data_prep.shards.tars import read_block, write_shard
from data_prep.tokenizer.encoder import load_encoder
from tests.support import prepare, small_recipe, write_jsonl


@pytest.fixture
def made(tmp_path, corpus, pieces):
    def make(family, **data):
        settings = {f"data.{key}": value for key, value in ({"input": corpus} | data).items()}
        return prepare(small_recipe(family, settings | {"out": tmp_path / "run"}), pieces)

    return make


def rows_of(tmp_path, shards):
    folder = str(tmp_path / "run/shards")
    return [row for s in shards for b in range(s.blocks) for row in read_block(folder, s, b)]


@given(st.integers(1, 300), st.integers(0, 9))
def test_permuted_is_a_permutation(size, key):
    order = [seeds.permuted(index, size, key) for index in range(size)]
    assert sorted(order) == list(range(size))
    assert seeds.all_permuted(np.arange(size), size, key).tolist() == order


def test_every_token_is_a_target_once_over_many_shards(made, tmp_path, texts, monkeypatch):
    monkeypatch.setattr(packing, "_MIN_SHARD_TOKENS", 1000)
    monkeypatch.setattr(packing, "_WANTED_SHARDS", 150)
    manifest = made("gpt2", holdout=0)
    encoder = load_encoder(str(tmp_path / "run/tokenizer"))
    stream = np.concatenate([[*encoder.encode(text), 2] for text in texts])
    assert len(manifest.train[0]) > 100
    assert (manifest.documents, manifest.tokens) == (len(texts), len(stream) - len(texts))
    expected = [tuple(stream[start : start + 33]) for start in range(0, len(stream) - 1, 32)]
    found = [tuple(row["original"]) for row in rows_of(tmp_path, manifest.train[0])]
    assert Counter(found) == Counter(expected)
    assert found != expected


def test_webdataset_reads_the_tars(made, tmp_path):
    manifest = made("bart", max_documents=30)
    paths = [str(tmp_path / "run/shards" / shard.name) for shard in manifest.shards]
    blocks = list(webdataset.WebDataset(paths, shardshuffle=False).decode())
    assert len({block["__key__"] for block in blocks}) == len(blocks)
    theirs = [
        row[:length].tolist()
        for block in blocks
        for row, length in zip(block["npz"]["input"], block["npz"]["input_length"], strict=True)
    ]
    assert theirs == [row["input"].tolist() for row in rows_of(tmp_path, manifest.shards)]


def test_whole_documents_are_held_out(made, tmp_path):
    texts = [f"{word} " * 50 for word in map(chr, range(0x4E00, 0x4E00 + 400))]
    manifest = made("gpt2", input=write_jsonl(tmp_path / "a.jsonl", texts * 2), holdout=0.1)
    held = manifest.splits["valid"]["documents"]
    assert 50 < held < 110
    assert held % 2 == 0  # both copies of each
    assert held + manifest.splits["train"]["documents"] == 800


def test_one_long_document_is_cut_up_and_its_tail_held_out(made, tmp_path, texts):
    (tmp_path / "book.txt").write_text("\n".join(texts))
    manifest = made("bart", input=tmp_path / "book.txt")
    assert manifest.holdout == "tail"
    train, valid = (
        sum(len(row["original"]) - 2 for row in rows_of(tmp_path, shards))
        for shards in (manifest.train[0], manifest.valid)
    )
    assert train + valid == pytest.approx(manifest.tokens, abs=1)
    assert valid == pytest.approx(0.05 * manifest.tokens, rel=0.01)


def test_ids_above_16_bits(tmp_path):
    rows = [{"original": np.array([69_999, 5])}]
    shard = write_shard(str(tmp_path), "train-0.tar", rows, {"original": 4}, 70_000)
    assert read_block(str(tmp_path), shard, 0)[0]["original"].tolist() == [69_999, 5]


@pytest.mark.parametrize("damage", [lambda b: b[:1000], lambda b: b[:900] + b"??" + b[902:]])
def test_a_damaged_shard_is_named(made, tmp_path, damage):
    shard = made("gpt2", max_documents=30).train[0][0]
    folder = str(tmp_path / "run/shards")
    Path(folder, shard.name).write_bytes(damage(Path(folder, shard.name).read_bytes()))
    with pytest.raises(InputError, match=shard.name):
        Manifest.load(folder).verify(folder)
    with pytest.raises(InputError, match=shard.name):
        read_block(folder, shard, 0)
