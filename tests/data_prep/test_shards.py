import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from data_prep import seeds
from data_prep.corpus import build as corpus_steps
from data_prep.corpus.pieces import Cleaner
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.shards import windows
from data_prep.shards.manifest import Manifest
from data_prep.shards.tars import read_block, write_shard
from data_prep.tokenizer.encoder import load_encoder
from pipeline.resolve import defaults
from pipeline.run.folder import RunFolder
from pipeline.stages import reuse
from tests.support import ROOT, job_for, prepare, small_recipe, tree_bytes, write_jsonl


@pytest.fixture
def made(tmp_path, corpus, pieces):
    def make(family, **data):
        usual = {"input": corpus, "noised_copies": 1}
        settings = {f"data.{key}": value for key, value in (usual | data).items()}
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
    monkeypatch.setattr(windows, "_MIN_SHARD_TOKENS", 100)
    texts = texts[:40]
    monkeypatch.setattr(windows, "_WANTED_SHARDS", 150)
    manifest = made("gpt2", holdout=0, max_documents=40)
    encoder = load_encoder(str(tmp_path / "run/tokenizer"))
    stream = np.concatenate([[*encoder.encode(text), 2] for text in texts])
    assert len(manifest.train[0]) > 100
    assert (manifest.documents, manifest.tokens) == (len(texts), len(stream) - len(texts))
    expected = [tuple(stream[start : start + 33]) for start in range(0, len(stream) - 1, 32)]
    found = [tuple(row["original"]) for row in rows_of(tmp_path, manifest.train[0])]
    assert Counter(found) == Counter(expected)
    assert found != expected


def test_the_manual_s_webdataset_loop_trains_on_every_row(made, tmp_path, monkeypatch):
    manifest = made("gpt2", max_documents=12, noised_copies=2)
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/shards.md").read_text(), re.DOTALL)
    (tmp_path / "runs").mkdir()
    shutil.copytree(tmp_path / "run", tmp_path / "runs/mine")
    monkeypatch.chdir(tmp_path)
    names = {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exec(example, names)

    theirs = Counter(tuple(row.tolist()) for row in names["rows"])
    shards = [shard for copy in manifest.train for shard in copy]
    assert theirs == Counter(tuple(row["original"].tolist()) for row in rows_of(tmp_path, shards))
    assert names["loss"].item() < np.log(600) - 1


def test_webdataset_reads_noised_and_held_out_tars(made, tmp_path):
    manifest = made("bart", max_documents=12)
    paths = [str(tmp_path / "run/shards" / shard.name) for shard in manifest.shards]
    blocks = list(webdataset.WebDataset(paths, shardshuffle=False).decode())
    assert len({block["__key__"] for block in blocks}) == len(blocks)
    theirs = [
        row[:length].tolist()
        for block in blocks
        for row, length in zip(block["npz"]["input"], block["npz"]["input_length"], strict=True)
    ]
    assert theirs == [row["input"].tolist() for row in rows_of(tmp_path, manifest.shards)]


STRAY = {
    f"{folder}/{name}": b"mine"
    for folder in ("tokenizer", "tokens", "shards")
    for name in ("notes.txt", "train-1.tar", "my.tokens", "old/manifest.json", ".work/mine")
}


def test_a_stopped_job_redoes_only_what_is_unfinished_and_spares_stray_files(
    tmp_path, texts, pieces, monkeypatch
):
    monkeypatch.setattr(corpus_steps, "PIECE_CHARS", 1500)
    cleaned, clean = [], Cleaner.__call__
    monkeypatch.setattr(Cleaner, "__call__", lambda *args: cleaned.append(1) or clean(*args))
    corpus = write_jsonl(tmp_path / "a.jsonl", [text[:400] for text in texts[:8]] * 2)
    settings = {"data.input": corpus, "data.dedup": "exact", "data.noised_copies": 2}
    whole, stopped = (small_recipe("bert", settings | {"out": tmp_path / o}) for o in "ab")
    for recipe in (whole, stopped):  # finished work of other settings is in the way
        prepare(recipe.changed("data", min_chars=9, noised_copies=3), pieces)
        for name, content in STRAY.items():
            storage.write(f"{recipe.out}/{name}", content)
    cleaned.clear()
    prepare(whole, pieces)
    needed, attempts = len(cleaned), 0
    while todo := next_item(job_for(stopped, pieces)):
        todo[0].do(todo[1])
        attempts += 1
    prepare(stopped, pieces)

    assert attempts > 10 and len(cleaned) == 2 * needed > 6
    for part in ("shards", "tokens"):
        assert tree_bytes(tmp_path / "a" / part) == tree_bytes(tmp_path / "b" / part)
    left = tree_bytes(tmp_path / "b")
    assert STRAY.items() <= left.items()
    assert not [name for name in left.keys() - STRAY if "/." in name or "train-002" in name]


@pytest.mark.parametrize(
    ("family", "keys"),
    [("bert", {"data.valid": "valid.jsonl"}), ("bart", {"data.max_documents": 1}), ("gpt2", {})],
)
def test_lengths_that_are_made_together_and_stopped_are_those_made_alone(
    tmp_path, texts, pieces, monkeypatch, family, keys
):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "valid.jsonl", texts[20:22])
    keys = keys | {"data.input": write_jsonl(tmp_path / "a.jsonl", texts[:20])}
    keys["data.noised_copies"] = 1
    for length in (32, 48):
        prepare(small_recipe(family, keys | {"data.seq_len": length, "out": f"of{length}"}), pieces)
    recipe = small_recipe(family, keys | {"data.seq_len": 32, "out": "both"})
    job = replace(job_for(recipe, pieces), phases={48: str(tmp_path / "phase")})
    while todo := next_item(job):
        todo[0].do(todo[1])
    job.run_here()

    assert [step.name for step in job.steps] == ["select", "write", "write"]
    assert tree_bytes("both/shards") == tree_bytes("of32/shards")
    alone = {name: held for name, held in tree_bytes("of48/shards").items() if "-text-" not in name}
    assert tree_bytes("phase") == alone


def next_item(job):
    for step in job.begin():
        for item in step.items():
            if not storage.exists(step.work_dir / f"done/{step.name}-{item}"):
                return step, item
    return None


@pytest.mark.parametrize("name", ["best", "finished", "phases", "t5"])
def test_finished_shards_are_the_last_release_s_byte_for_byte(tmp_path, monkeypatch, name):
    stored = ROOT / "tests/formats/v3" / name
    monkeypatch.chdir(tmp_path)
    shutil.copy(stored.parent / "corpus.txt", tmp_path)
    recipe = defaults.load(str(stored), ["out=run", "data.input=corpus.txt"])
    prepare(recipe, (stored / "tokenizer/tokenizer.model").read_bytes())
    ours, theirs = tree_bytes("run/shards"), tree_bytes(stored / "shards")
    del ours["manifest.json"], theirs["manifest.json"]  # it has paths
    assert ours == theirs


def test_whole_documents_are_held_out(made, tmp_path):
    texts = [f"{word} " * 10 for word in map(chr, range(0x4E00, 0x4E00 + 400))]
    manifest = made("gpt2", input=write_jsonl(tmp_path / "a.jsonl", texts * 2), holdout=0.1)
    held = manifest.splits["valid"]["documents"]
    assert 50 < held < 110
    assert held % 2 == 0  # both copies of each
    assert held + manifest.splits["train"]["documents"] == 800


def test_one_long_document_is_cut_up_and_its_tail_held_out(made, tmp_path, texts):
    (tmp_path / "book.txt").write_text("\n".join(texts[:60]))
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
    shard = made("gpt2", max_documents=5).train[0][0]
    folder = str(tmp_path / "run/shards")
    Path(folder, shard.name).write_bytes(damage(Path(folder, shard.name).read_bytes()))
    with pytest.raises(InputError, match=shard.name):
        Manifest.load(folder).verify(folder)
    with pytest.raises(InputError, match=shard.name):
        read_block(folder, shard, 0)


def test_the_manifest_does_not_grow_with_the_files(tmp_path, texts, pieces):
    sizes = []
    for count in (33, 66):
        run = RunFolder.at(str(tmp_path / f"run{count}"))
        (tmp_path / f"text{count}").mkdir()
        for number, text in enumerate(texts[:count]):
            write_jsonl(tmp_path / f"text{count}/{number:02d}.jsonl", [text[:100]])
        recipe = small_recipe("gpt2", {"data.input": tmp_path / f"text{count}", "out": run.url})
        manifest = prepare(recipe, pieces)
        loaded = f"{run.shards}/manifest.json", f"{run.tokens}/index.json"
        sizes.append(sum(map(storage.size, loaded)))
    assert sizes[1] < sizes[0] + 100

    copy = RunFolder.at(str(tmp_path / "copy"))
    reuse.copy_shards(Manifest.load(run.shards), run, copy)
    assert tree_bytes(copy.shards) == tree_bytes(run.shards)
    sources = list(Manifest.load(copy.shards).read_sources(copy.shards))
    assert [Path(file["url"]).stem for file in sources] == [f"{n:02d}" for n in range(66)]
    assert sum(file["kept"]["tokens"] for file in sources) == manifest.tokens
