"""Each source has held-out text of its own, which weights and filters leave as it is."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from data_prep.corpus import build
from data_prep.corpus.clean_tokens import Index
from data_prep.shards.manifest import Manifest, part_names
from data_prep.shards.selection import make_rules
from data_prep.tokenizer.folder import load_pipeline
from pipeline.run.folder import RunFolder
from tests.support import ROOT, prepare, small_recipe, write_jsonl
from training.data.order import Rows, held_out_samples

WORDS = ["the", "class", "of", "an", "object", "is", "name", "that", "each", "function", "value"]


def text(name):
    """Each sentence has a mark of its own. C4's rules take out the line that has no full stop."""
    rng = random.Random(name)
    count = 300 if name == "c0" else rng.choice([5, 9])
    lines = [f"It {' '.join(rng.sample(WORDS, 5))} [{name}x{n}]." for n in range(count)]
    return "\n".join([*lines, "Home | About"])


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Many documents, too few for chance, and a single one."""
    monkeypatch.setattr(build, "PIECE_CHARS", 9000)
    return [
        write_jsonl(tmp_path / f"{letter}.jsonl", [text(f"{letter}{n}") for n in range(count)])
        for letter, count in (("a", 150), ("b", 11), ("c", 1))
    ]


@pytest.fixture
def made(tmp_path, pieces):
    def make(out, family="gpt2", **data):
        data = {"holdout": 0.03, "noised_copies": 1} | data
        keys = {f"data.{key}": value for key, value in data.items()}
        prepare(small_recipe(family, keys | {"out": tmp_path / out}), pieces)
        return RunFolder.at(str(tmp_path / out))

    return make


def texts_of(run):
    """That of the training rows, and that of each held-out part."""
    rows, decode = Rows(run.shards, run.manifest, None, 0), load_pipeline(run.tokenizer).decode

    def joined(read, numbers):
        return "\n".join(decode(read(n)["original"].tolist()) for n in numbers)

    held = {s.name: joined(rows.valid, s.rows) for s in held_out_samples(run.manifest, 10**6)}
    return joined(rows.train, range(rows.per_pass)), held


def marks(text):
    return set(re.findall(r"\[(\w+)\]", text))


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_weights_and_filters_leave_each_source_s_text(made, sources, family):
    weighted = [{"path": p, "weight": w} for p, w in zip(sources, (1, 5, 2), strict=True)]
    plain = made("plain", family, input=sources)
    filtered = made("filtered", family, input=sources, filters=["c4"], min_chars=300, dedup="exact")
    for run in (plain, made("weighted", family, input=weighted), filtered):
        assert run.manifest.valid == plain.manifest.valid
        train, held = texts_of(run)
        assert {name: {mark[0] for mark in marks(own)} for name, own in held.items()} == {
            f"{letter}.jsonl": {letter} for letter in "abc"
        }
        assert marks(train).isdisjoint(marks("".join(held.values())))
        assert {mark[0] for mark in marks(train)} == set("abc")
        for unit in ("documents", "tokens"):
            assert getattr(run.manifest, unit) == sum(e["kept"][unit] for e in run.manifest.inputs)
    assert "About" not in train and "About" in held["a.jsonl"]
    assert filtered.manifest.documents < 0.7 * plain.manifest.documents


def test_a_user_s_rule_edits_held_out_text_and_drops_none(made, sources, tmp_path):
    (file := tmp_path / "rules.py").write_text(
        "hide = lambda text, url: text.replace('About', 'Hidden')\n"
        "long = lambda text, url: len(text) > 300\n"
    )
    run = made("run", input=sources[0], filters=[f"{file}:long", f"{file}:hide"])
    held, plain = texts_of(run)[1]["a.jsonl"], made("plain", input=sources[0]).manifest
    assert "About" not in held and "Hidden" in held
    assert run.manifest.splits["valid"]["documents"] == plain.splits["valid"]["documents"]
    assert run.manifest.documents < plain.documents


def test_other_languages_are_not_held_out(made, sources, tmp_path):
    german = [
        f"Das ist der {n}. Satz, und er wurde nicht für diese Leser geschrieben." for n in range(99)
    ]
    given = [*map(text, range(99)), *german]
    mixed = write_jsonl(tmp_path / "mixed.jsonl", given)
    held = texts_of(made("run", input=mixed, holdout=0.2, languages=["de"], min_chars=20))[1]
    assert "Leser" in held["mixed.jsonl"] and not marks(held["mixed.jsonl"])


def test_a_source_is_scored_on_the_same_rows_alone_and_filtered(made, sources):
    alone = made("alone", input=sources[0], min_chars=300)
    assert texts_of(alone)[1] == {"a.jsonl": texts_of(made("all", input=sources))[1]["a.jsonl"]}


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_copies_are_held_out_alike_with_data_like(made, sources, tmp_path, dedup):
    copies = write_jsonl(tmp_path / "copies.jsonl", [text(f"a{n // 2}") for n in range(60)])
    keys = {"input": copies, "holdout": 0.3, "dedup": dedup}
    filtered = made("filtered", like=sources[1], like_share=0.5, min_chars=300, **keys)
    assert filtered.manifest.valid == made("plain", **keys).manifest.valid != []


def test_a_passage_of_a_held_out_end_is_not_trained_on(made, tmp_path):
    licence = text("licence") * 2
    books = [write_jsonl(tmp_path / "a.jsonl", [licence + text("c0") + licence])]
    books.append(write_jsonl(tmp_path / "b.jsonl", [text("c0").replace("c0", "d0")]))
    train, held = texts_of(made("run", input=books, holdout=0.05))
    assert "licencex0" in marks(held["a.jsonl"]) and marks(train).isdisjoint(marks(held["a.jsonl"]))


def test_a_source_of_a_few_large_documents_holds_out_only_its_share(made, sources):
    run = made("run", input=sources, holdout=0.01)
    rows = run.manifest.parts["valid"]
    assert len(marks(texts_of(run)[1]["b.jsonl"])) < 3 and rows["b.jsonl"] < rows["c.jsonl"]


def test_tokens_of_version_2_hold_out_what_they_did(made, sources):
    run = made("run", input=sources)
    index = replace(Index.find(run.tokens), held_apart=False)
    assert not make_rules(run.tokens, index, 0.03, None).instead
    assert make_rules(run.tokens, Index.find(run.tokens), 0.03, None).instead
    assert not Index.find(str(next(ROOT.glob("tests/formats/**/tokens")))).held_apart


def test_shards_of_version_4_have_one_loss_on_their_first_rows(made, sources):
    path = Path(made("run", input=sources).shards, "manifest.json")
    stored = json.loads(path.read_text())
    assert stored["version"] == 5 and stored.pop("parts")
    path.write_text(json.dumps(stored | {"version": 4}))
    [sample] = held_out_samples(Manifest.load(str(path.parent)), 9)
    assert sample.rows == range(9)


def test_what_a_filter_drops_is_not_trained_on_however_little_is_left(made, sources):
    run = made("run", input=sources[0], holdout=0.5, max_chars=300)
    assert run.manifest.holdout == "documents"
    assert all(len(text(mark.partition("x")[0])) <= 300 for mark in marks(texts_of(run)[0]))


def test_each_file_of_data_valid_has_its_own_rows(made, sources, tmp_path):
    for name in ("new", "old"):
        (tmp_path / "valid" / name).mkdir(parents=True)
        write_jsonl(tmp_path / f"valid/{name}/text.jsonl", [text(name)])
    write_jsonl(tmp_path / "valid/blank.jsonl", [" "])
    _, held = texts_of(made("run", input=sources[1], valid=tmp_path / "valid"))
    assert {name: {mark[:3] for mark in marks(own)} for name, own in held.items()} == {
        "new/text.jsonl": {"new"},
        "old/text.jsonl": {"old"},
    }


def test_names_are_short_distinct_and_without_secrets():
    urls = ["/d/web/", "/d/a/*.txt", "/d/b/*.txt", "/d/web", "https://me:pw@x.test/f.txt?key=k3y"]
    assert part_names(urls) == ["web", "a/*.txt", "b/*.txt", "web 2", "f.txt?key=***"]
