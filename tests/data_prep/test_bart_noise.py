from collections import Counter

import numpy as np
import pytest
import sentencex
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from data_prep.corpus.sentences import sentence_starts
from data_prep.objectives.bart import Denoising
from data_prep.objectives.base import Objective, Vocabulary, Window

VOCABULARY = Vocabulary(1000, (0, 1, 2, 3, 4), eos=2, bos=0, pad=1, unk=3, mask=4)
MASK, TOKENS = 4, np.arange(10, 136)
# The base class's `block` makes one row after another.
WAYS = {"row by row": Objective.block, "at once": Denoising.block}


@pytest.fixture(params=WAYS)
def noised(request):
    def inputs(**noisers):
        objective = Denoising(**{"permute": 0, "infill": 0} | noisers)
        windows = [Window(TOKENS, np.arange(126) % 21 == 0, TOKENS > 0)] * 300
        rows = WAYS[request.param](objective, windows, VOCABULARY, np.random.default_rng(0))
        return [row["input"][1:-1] for row in rows]

    return inputs


def share_lost(rows):
    return 1 - np.mean([(row != MASK).sum() for row in rows]) / len(TOKENS)


def test_infilling_covers_30_percent_and_an_empty_span_inserts_a_mask(noised):
    rows = noised(infill=0.3)
    assert share_lost(rows) == approx(0.3, abs=0.005)
    spans = np.concatenate([(row[2:] - row[:-2] - 1)[row[1:-1] == MASK] for row in rows])
    assert spans.mean() == approx(3, abs=0.25)
    assert (spans == 0).mean() == approx(np.exp(-3), abs=0.015)


def test_masking_keeps_the_length_and_deletion_leaves_no_mark(noised):
    masked, deleted = noised(mask=0.2), noised(delete=0.2)
    assert [share_lost(masked), share_lost(deleted)] == approx([0.2, 0.2], abs=0.01)
    assert all(((row == TOKENS) | (row == MASK)).all() for row in masked)
    assert not any(MASK in row for row in deleted)


def test_permutation_moves_whole_sentences(noised):
    rows = noised(permute=1)
    assert all(sorted(r.reshape(6, 21).tolist()) == TOKENS.reshape(6, 21).tolist() for r in rows)
    assert np.mean([row[0] == TOKENS[0] for row in rows]) == approx(1 / 6, abs=0.06)


def test_rotation_starts_anywhere(noised):
    rows = noised(rotate=1)
    assert all(np.array_equal(row, np.roll(TOKENS, 10 - row[0])) for row in rows)
    assert len({row[0] for row in rows}) > 100


shares = st.sampled_from([0, 0.3, 1])


def window_of(tokens):
    ids = np.array(tokens)
    return Window(ids, ids % 10 == 0, ids > 0)


@given(
    st.sampled_from(list(WAYS)),
    st.lists(st.lists(st.sampled_from([2, 10, 11, 12, 13]), min_size=1), min_size=1, max_size=4),
    st.fixed_dictionaries(dict.fromkeys(["permute", "rotate", "infill", "mask", "delete"], shares)),
    st.integers(0, 99),
)
def test_any_combination_fits_and_keeps_the_ends_of_documents(way, texts, noisers, seed):
    texts = [[t if t == 2 else t + 10 * n for t in text] for n, text in enumerate(texts)]
    windows = list(map(window_of, texts))
    rows, again = (
        WAYS[way](Denoising(**noisers), windows, VOCABULARY, np.random.default_rng(seed))
        for _ in range(2)
    )
    assert [window.tokens.tolist() for window in windows] == texts
    for row, same, text in zip(rows, again, texts, strict=True):
        assert np.array_equal(row["input"], same["input"])
        assert len(row["input"]) <= len(row["original"]) <= len(text) + 2
        assert (row["input"] == 2).sum() == (row["original"] == 2).sum()
        assert set(row["input"]) <= {*row["original"], MASK}


@pytest.mark.parametrize(
    "noisers",
    [
        {"permute": 0.7, "infill": 0},
        {"permute": 0, "infill": 0, "rotate": 0.5},
        {"permute": 0, "infill": 0.4, "span_mean": 1},
        {"permute": 0, "infill": 0.9, "span_mean": 0.5},
    ],
)
def test_a_block_gives_each_result_as_often_as_single_rows_do(noisers):
    windows = [window_of([10, 11, 20, 30, 2, 40, 41]), window_of([50, 60, 61])] * 4000
    rng = np.random.default_rng(0)
    single, block = (
        Counter(
            row["input"].tobytes() for row in way(Denoising(**noisers), windows, VOCABULARY, rng)
        )
        for way in WAYS.values()
    )
    both = single + block
    chi_squared = sum((single[row] - block[row]) ** 2 / both[row] for row in both)
    assert chi_squared < len(both) + 4 * np.sqrt(2 * len(both))


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Dr. Smith came. ", "He left."]),
        ("pt", ["O Art. 5º consta a fls. 12 dos autos. ", "Nada mais."]),
        ("en", ["今日は晴れ。", "明日は雨。"]),
        ("en", ["  So did I\xa0. ", "Then he left."]),
        ("en", ["A title\n", "Wrapped prose that\ngoes on."]),
    ],
)
def test_sentences_split_where_a_reader_would(language, sentences):
    indent = len(sentences[0]) - len(sentences[0].lstrip())
    assert sentence_starts("".join(sentences), language) == [indent, len(sentences[0])]


@given(
    st.sampled_from(["en", "de", "ja", "hi"]),
    st.lists(st.sampled_from([*' \t\r.?"(。।é1', "Dr", "He", ". ", "..."])).map("".join),
)
def test_the_splitter_loses_no_character_so_offsets_can_be_counted(language, text):
    assert "".join(sentencex.segment(language, text)) == text
