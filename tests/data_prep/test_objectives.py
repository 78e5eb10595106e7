"""Each objective's noise, on real text, as a run's loader gives it."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from data_prep.errors import InputError
from data_prep.objectives import blocks
from data_prep.objectives.base import Spans, Vocabulary, Window
from data_prep.objectives.masked import FullSentences, SentenceOrder, choose
from data_prep.tokenizer.folder import from_pieces, load_pipeline
from tests.support import prepare, small_recipe, write_jsonl
from training.data.order import Rows
from training.families import FAMILIES

MASK, EOS = 4, 2
BY_WORD_ONLINE = {"objective.unit": "word", "objective.online": True}


@pytest.fixture(scope="module")
def rows_of(tmp_path_factory, corpus, pieces):
    """One pass of a family's rows. Those of equal settings are made once."""
    made = {}

    def make(family, settings=None):
        key = family, repr(settings or {})
        if key not in made:
            out = tmp_path_factory.mktemp("run")
            usual = {"data.input": corpus, "data.holdout": 0, "data.noised_copies": 1}
            recipe = small_recipe(
                family, usual | {"out": out, "data.seq_len": 63} | (settings or {})
            )
            rows = Rows(f"{recipe.out}/shards", prepare(recipe, pieces), recipe.objective, 0)
            made[key] = [rows.train(position) for position in range(rows.per_pass)]
        return made[key]

    return make


@pytest.fixture(scope="module")
def documents(pieces, texts):
    """The ids of each document, by SentencePiece itself."""
    return sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(texts)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("bert", {}), ("bert", BY_WORD_ONLINE), ("roberta", {}), ("albert", {})],
)
def test_15_percent_are_chosen_and_split_80_10_10(rows_of, pieces, family, settings):
    settings = settings | {"objective.train_mask": None}
    rows = rows_of(family, settings)
    clean, noised = (
        np.concatenate([r[f][r["chosen"]] for r in rows]) for f in ("original", "input")
    )
    assert len(clean) / sum((row["original"] > 4).sum() for row in rows) == approx(0.15, abs=0.005)
    assert [(noised == MASK).mean(), (noised == clean).mean()] == approx([0.8, 0.1], abs=0.01)
    assert clean.min() > 4 and noised.min() == MASK
    for row in rows:
        assert set(np.flatnonzero(row["input"] != row["original"])) <= set(row["chosen"])
    if settings == BY_WORD_ONLINE or family == "albert":
        piece = from_pieces(pieces).pipeline.id_to_token
        for row in rows:
            tokens, chosen = row["original"].tolist(), set(row["chosen"])
            for place in range(2, len(tokens)):
                if min(tokens[place - 1 : place + 1]) > 4 and piece(tokens[place])[0] not in "▁<":
                    assert (place in chosen) == (place - 1 in chosen)


def test_ngram_lengths_fall_as_one_over_n():
    everywhere = np.ones(400_000, bool)
    chosen = choose(everywhere, everywhere, 0.01, 3, np.random.default_rng(0))
    runs = Counter(map(len, np.split(chosen, np.flatnonzero(np.diff(chosen) > 1) + 1)))
    assert [runs[n] / runs.total() for n in (1, 2, 3)] == approx([6 / 11, 3 / 11, 2 / 11], abs=0.03)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("bert", {}), ("bert", BY_WORD_ONLINE), ("albert", {})],
)
def test_half_of_the_pairs_are_false(rows_of, documents, family, settings):
    rows = rows_of(family, settings)
    corpus = "\0".join("".join(map(chr, ids)) for ids in documents)
    assert np.mean([row["label"][0] for row in rows]) == approx(0.5, abs=0.02)
    same_document = []
    for row in rows[:1000]:
        a, b, _ = "".join(map(chr, row["original"][1:])).split(chr(EOS))
        assert a and b and len(row["original"]) <= 63
        if not row["label"][0] or family == "albert":
            assert (b + a if row["label"][0] else a + b) in corpus
        elif corpus.count(a) == corpus.count(b) == 1:
            same_document.append(len({corpus.count("\0", 0, corpus.index(x)) for x in (a, b)}) == 1)
    assert not any(same_document)
    assert family == "albert" or len(same_document) > 150


@pytest.mark.parametrize(
    ("corpus_texts", "message"),
    [
        (["One here. Two here. " * 50], "more than one document"),
        (["Just the one."] * 50, "only one"),
    ],
)
def test_next_sentence_needs_documents_and_sentences(rows_of, tmp_path, corpus_texts, message):
    with pytest.raises(InputError, match=message):
        rows_of("bert", {"data.input": write_jsonl(tmp_path / "a.jsonl", corpus_texts)})


@pytest.mark.parametrize("family", ["roberta", "albert", "mass", "xlnet"])
def test_no_text_is_cut_off(rows_of, documents, family):
    found = np.concatenate([row["original"] for row in rows_of(family)])
    lost = Counter(np.concatenate(documents).tolist()) - Counter(found.tolist())
    assert lost.total() <= (20 if family == "albert" else 0)  # a lone token makes no pair


def test_mass_masks_half_of_each_sentence_and_tags_its_language(rows_of, tmp_path):
    english = write_jsonl(tmp_path / "a.jsonl", ["The class is here. It has a rather long name."])
    portuguese = write_jsonl(tmp_path / "b.jsonl", ["O Art. 5º consta a fls. 12. Nada mais."])
    settings = {"data.input": [english, portuguese], "objective.languages": ["en", "pt"]}
    rows = rows_of("mass", settings | {"out": tmp_path})
    tokenizer = load_pipeline(str(tmp_path / "tokenizer"))
    assert {tokenizer.decode(row["original"][:-1].tolist(), False).strip() for row in rows} == {
        "<lang:en>The class is here.",
        "<lang:en>It has a rather long name.",
        "<lang:pt>O Art. 5º consta a fls. 12.",
        "<lang:pt>Nada mais.",
    }
    for row in rows:
        span = np.flatnonzero(row["input"] == MASK)
        assert span[-1] - span[0] + 1 == len(span) == (len(row["original"]) - 1) // 2


def test_mass_can_pack_its_rows_and_mix_its_masks(rows_of):
    settings = {"objective.packed": True, "objective.mixed_masks": True}
    rows, objective = rows_of("mass", settings), small_recipe("mass", settings).objective
    assert np.mean([len(row["original"]) for row in rows]) > 40
    runs = [slice(*row["run"]) for row in rows]
    for row, run in zip(rows, runs, strict=True):
        assert objective.input_and_target(row)[1].tolist() == row["original"][run].tolist()
        assert run.stop - run.start == (len(row["original"]) - 1) // 2
        assert np.array_equal(np.delete(row["input"], run), np.delete(row["original"], run))
    clean, noised = (
        np.concatenate([row[field][run] for row, run in zip(rows, runs, strict=True)])
        for field in ("original", "input")
    )
    assert [(noised == MASK).mean(), (noised == clean).mean()] == approx([0.8, 0.1], abs=0.01)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_held_out_rows_keep_their_noise_when_training_masks_more(tmp_path, corpus, pieces, family):
    def rows(name, share):
        settings = {"data.input": corpus, "data.max_documents": 40, "data.noised_copies": 1}
        recipe = small_recipe(
            family, settings | {"out": tmp_path / name, "objective.train_mask": share}
        )
        return Rows(f"{recipe.out}/shards", prepare(recipe, pieces), recipe.objective, 0)

    usual, more = rows("usual", None), rows("more", 0.4)
    assert all(np.array_equal(usual.valid(n)["input"], more.valid(n)["input"]) for n in range(9))
    trained = list(map(more.train, range(200)))
    plain = sum((row["original"] > 4).sum() for row in trained)
    assert sum(len(row["chosen"]) for row in trained) / plain == approx(0.4, abs=0.01)


def test_xlnet_predicts_a_sixth_in_short_spans_in_a_random_order(rows_of):
    rows = rows_of("xlnet")
    orders = [row["order"] for row in rows]
    assert sum(map(len, orders)) / (63 * len(rows)) == approx(1 / 6, abs=0.01)
    assert all(len(set(order)) == len(order) for order in orders)
    assert np.mean([order[0] < order[1] for order in orders if len(order) > 1]) == approx(
        0.5, abs=0.04
    )
    runs = [
        len(r) for o in orders for r in np.split(o, np.flatnonzero(np.diff(np.sort(o)) > 1) + 1)
    ]
    assert np.mean(runs) == approx(3, abs=0.25)
    assert np.bincount(np.concatenate(orders))[1:] / len(rows) == approx(1 / 6, abs=0.04)


@given(
    st.sampled_from(sorted(FAMILIES)),
    st.integers(8, 21),
    st.lists(st.integers(5, 9), min_size=2, max_size=22),
    st.integers(0, 99),
)
def test_a_row_fits_its_widths_and_depends_on_its_generator_alone(family, seq_len, tokens, seed):
    objective, vocabulary = (
        FAMILIES[family].objectives[0](),
        Vocabulary(10, (0, 1, 2, 3, 4), 2, 0, 1, 3, 4),
    )
    ids = np.array(tokens[: objective.window(seq_len)[0]])
    window = Window(ids, ids == 5, ids < 8)
    window = window._replace(other=window)
    row, again = (objective.row(window, vocabulary, np.random.default_rng(seed)) for _ in range(2))
    assert row.keys() == objective.widths(seq_len).keys()
    for field, width in objective.widths(seq_len).items():
        assert len(row[field]) <= width
        assert np.array_equal(row[field], again[field])


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)).map(sorted), min_size=1))
def test_picking_takes_each_row_s_least_keys_and_the_first_of_equal_ones(rows):
    counts, lengths = np.array(rows).T
    keys = 2 * np.random.default_rng(0).integers(3, size=(len(rows), 7), dtype=np.uint32)
    rng = SimpleNamespace(integers=lambda _, size, dtype: keys[:, : size[1]])
    expected = [
        lengths[:row].sum() + at
        for row, (count, length) in enumerate(rows)
        for at in sorted(sorted(range(length), key=keys[row].__getitem__)[:count])
    ]
    assert blocks.pick(lengths, counts, rng).tolist() == expected


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (FullSentences(), [(0, 10, 0), (10, 17, 1), (17, 24, 1), (24, 34, 1)]),
        (SentenceOrder(short=0), [(0, 7, 0), (8, 17, 1), (17, 24, 1), (24, 32, 1)]),
    ],
)
def test_windows_hold_whole_sentences_and_a_long_one_in_even_parts(objective, expected):
    sentences = [(0, 4, 0), (4, 7, 0), (8, 10, 1), (10, 32, 1), (33, 34, 2)]
    cuts = objective.cuts(Spans(*np.array(sentences).T), 10, np.random.default_rng(0))
    assert list(zip(*cuts, strict=True)) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("tokens[1:]", "just as many"),
        ("tokens + 99", "outside 0 to 9"),
        ("None", "sequence of token ids"),
    ],
)
def test_a_faulty_noiser_is_named(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def noise(tokens, vocabulary, rng): return {body}")
    objective, ids = FullSentences(noiser=f"{tmp_path}/mine.py:noise"), np.array([5, 6, 7])
    with pytest.raises(InputError, match=rf"mine\.py:noise.*{message}"):
        objective.row(Window(ids, ids > 0, ids > 0), Vocabulary(10, (0, 2), 2, 0), None)
