"""`data.like` keeps the share of the documents that is most like some examples."""

import json
import random

import numpy as np
import pytest

from data_prep.corpus import build, clean_tokens, like
from data_prep.corpus.clean_tokens import Index
from data_prep.errors import InputError
from data_prep.filters import likeness
from data_prep.readers import sources
from tests.support import job_for, prepare, small_recipe, tree_bytes, words, write_jsonl

LATIN = [
    ["ship", "sail", "the", "sea", "and", "whale", "captain", "of", "deck", "wind", "a", "harbour"],
    ["tax", "the", "bank", "and", "market", "price", "of", "share", "a", "profit", "loan", "wind"],
]
UNSPACED = [list("船帆海鲸的长在甲板风港了"), list("税银行的市场在价股利风了")]


def documents(vocabularies, kind, count, seed=0):
    rng, space = random.Random(f"{kind} {seed}"), " " * (vocabularies is LATIN)
    return [
        space.join(rng.choices(vocabularies[kind], k=rng.randint(15, 60))) for _ in range(count)
    ]


@pytest.fixture
def recipe(tmp_path):
    def make(vocabularies=LATIN, out="run", **data):
        """The first 60 of its 300 lines are like the examples."""
        corpus, like = tmp_path / "a.jsonl", tmp_path / "like.txt"
        if not corpus.exists():
            write_jsonl(corpus, documents(vocabularies, 0, 60) + documents(vocabularies, 1, 240))
            like.write_text("\n".join(documents(vocabularies, 0, 20, seed=1)))
        given = {"input": corpus, "like": like, "like_share": 0.2, "holdout": 0} | data
        settings = {f"data.{key}": value for key, value in given.items()}
        return small_recipe("gpt2", settings | {"out": tmp_path / out})

    return make


def kept_texts(folder):
    """Their hashes, which are the same however the file was split."""
    index = Index.find(tokens := f"{folder}/tokens")
    found = [
        clean_tokens.read_documents(tokens, name)[clean_tokens.read_kept(tokens, name, index)]
        for name in index.pieces
    ]
    return np.concatenate(found)


@pytest.mark.parametrize("vocabularies", [LATIN, UNSPACED])
def test_the_documents_like_the_examples_are_kept(tmp_path, recipe, pieces, vocabularies):
    manifest = prepare(recipe(vocabularies), pieces)
    assert kept_texts(tmp_path / "run")["number"].tolist() == list(range(1, 61))
    assert manifest.documents == 60
    assert manifest.inputs[0]["dropped"]["not_like_the_examples"]["documents"] == 240
    near = list(map(json.loads, (tmp_path / "run/dropped/borderline.jsonl").open()))
    assert [(e["passes"], e["line"] <= 60) for e in near] == [(False, False)] * 3 + [
        (True, True)
    ] * 3
    assert near[2]["score"] < near[3]["score"] == near[3]["threshold"]


def test_a_file_whose_later_parts_are_empty_is_learnt_from(tmp_path, recipe, pieces, monkeypatch):
    monkeypatch.setattr(sources, "PART_BYTES", 400)
    monkeypatch.setattr(build, "_GATHERED_BYTES", 400)
    monkeypatch.setattr(like, "SAMPLED_PARTS", 2)
    recipe()
    rows = ",\n".join((tmp_path / "a.jsonl").read_text().splitlines())
    (tmp_path / "all.json").write_text(f"[{rows}]")
    prepare(recipe(input=tmp_path / "all.json"), pieces)
    assert kept_texts(tmp_path / "run")["number"].tolist() == list(range(1, 61))


def test_the_share_is_exact_and_of_what_other_cleaning_has_left(tmp_path, recipe, pieces):
    recipe()
    with open(tmp_path / "a.jsonl", "a") as file:
        file.write('{"text": "ship"}\n' + (tmp_path / "a.jsonl").read_text())
    manifest = prepare(recipe(like_share=0.07, dedup="exact", min_chars=9), pieces)
    dropped = {name: each["documents"] for name, each in manifest.inputs[0]["dropped"].items()}
    assert dropped == {"too_short": 1, "exact_duplicate": 300, "not_like_the_examples": 279}
    assert prepare(recipe(like_share=0.035, out="ties"), pieces).documents == 21
    assert prepare(recipe(like_share=1, out="all"), pieces).documents == 601


def test_workers_may_take_the_items_in_any_order_and_twice(tmp_path, recipe, pieces, monkeypatch):
    monkeypatch.setattr(sources, "PART_BYTES", 9000)
    monkeypatch.setattr(build, "PIECE_CHARS", 3000)
    keys = {"like_share": 0.13, "dedup": "exact"}
    assert prepare(recipe(**keys), pieces).documents == 39
    job = job_for(recipe(out="other", **keys), pieces)
    for step in job.begin():
        for item in reversed(step.items()):
            if step.name in ("sample", "choose"):
                step.work(item)
            step.do(item)
    job.finish()
    assert len(Index.find(f"{tmp_path}/run/tokens").pieces) > 9
    for part in ("tokens", "shards", "dropped"):
        assert tree_bytes(tmp_path / "run" / part) == tree_bytes(tmp_path / "other" / part)


def test_a_score_depends_on_its_own_text_alone():
    texts = [*documents(LATIN, 0, 900), "", "ship " * 40_000, *documents(UNSPACED, 1, 9)]
    weights = likeness.learn(documents(LATIN, 0, 9), texts[:20], 0.5)
    alone = [likeness.scores(weights, [text])[0] for text in texts]
    assert likeness.scores(weights, texts).tolist() == alone


def test_new_examples_make_new_tokens_and_leave_the_held_out_text(tmp_path, recipe, pieces):
    def valid(out):
        return {k: v for k, v in tree_bytes(tmp_path / out / "shards").items() if "valid" in k}

    prepare(recipe(out="plain", like=None, like_share=0.1, holdout=0.1), pieces)
    prepare(recipe(holdout=0.1), pieces)
    assert valid("run") == valid("plain") != {}
    (tmp_path / "like.txt").write_text("\n".join(documents(LATIN, 1, 20, seed=1)))
    prepare(recipe(holdout=0.1), pieces)
    assert kept_texts(tmp_path / "run")["number"].min() > 60


def test_examples_need_not_have_the_corpus_s_field_but_must_have_text(tmp_path, recipe, pieces):
    recipe()
    corpus = tmp_path / "a.jsonl"
    corpus.write_text(corpus.read_text().replace('"text"', '"body"'))
    like = write_jsonl(tmp_path / "like.jsonl", documents(LATIN, 0, 20, seed=1))
    assert prepare(recipe(like=like, text_field="body"), pieces).documents == 60
    with pytest.raises(InputError, match=r"data\.like: there is no text in"):
        prepare(recipe(like=write_jsonl(like, [" "]), text_field="body"), pieces)


def test_the_funnel_and_the_report_show_both_sides(commands, tmp_path, recipe):
    data = recipe().data
    keys = {"data.input": data.input, "data.like": data.like, "data.like_share": 0.2}
    command = "prepare", "gpt2-tiny", *words(keys | {"out": tmp_path / "run"})
    funnel = commands.json(*command, "--sample", 300)
    assert funnel["kept"]["documents"] == 60
    sides = [(e["passes"], "tax" in e["text"] or "loan" in e["text"]) for e in funnel["borderline"]]
    assert sides == [(False, True)] * 3 + [(True, False)] * 3
    commands(*command)
    commands("report", tmp_path / "run")
    for shown in (
        commands(*command, "--sample", 99).stdout,
        (tmp_path / "run/report.html").read_text(),
    ):
        assert "just passed: likeness" in shown and "just failed: likeness" in shown
