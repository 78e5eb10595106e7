import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from data_prep.corpus.sentences import sentence_starts
from data_prep.objectives.bart import Denoising
from data_prep.objectives.base import Vocabulary, Window

VOCABULARY = Vocabulary(1000, (0, 1, 2, 3, 4), eos=2, bos=0, pad=1, unk=3, mask=4)
MASK, TOKENS = 4, np.arange(10, 136)


def noised(count=300, **noisers):
    objective = Denoising(**{"permute": 0, "infill": 0} | noisers)
    window = Window(TOKENS, np.arange(126) % 21 == 0, TOKENS > 0)
    rng = np.random.default_rng(0)
    return [objective.row(window, VOCABULARY, rng)["input"][1:-1] for _ in range(count)]


def share_lost(rows):
    return 1 - np.mean([(row != MASK).sum() for row in rows]) / len(TOKENS)


def test_infilling_covers_30_percent_and_an_empty_span_inserts_a_mask():
    rows = noised(infill=0.3)
    assert share_lost(rows) == approx(0.3, abs=0.005)
    spans = np.concatenate([(row[2:] - row[:-2] - 1)[row[1:-1] == MASK] for row in rows])
    assert spans.mean() == approx(3, abs=0.25)
    assert (spans == 0).mean() == approx(np.exp(-3), abs=0.015)


def test_masking_keeps_the_length_and_deletion_leaves_no_mark():
    masked, deleted = noised(mask=0.2), noised(delete=0.2)
    assert [share_lost(masked), share_lost(deleted)] == approx([0.2, 0.2], abs=0.01)
    assert all(((row == TOKENS) | (row == MASK)).all() for row in masked)
    assert not any(MASK in row for row in deleted)


def test_permutation_moves_whole_sentences():
    rows = noised(permute=1)
    assert all(sorted(r.reshape(6, 21).tolist()) == TOKENS.reshape(6, 21).tolist() for r in rows)
    assert np.mean([row[0] == TOKENS[0] for row in rows]) == approx(1 / 6, abs=0.06)


def test_rotation_starts_anywhere():
    rows = noised(rotate=1)
    assert all(np.array_equal(row, np.roll(TOKENS, 10 - row[0])) for row in rows)
    assert len({row[0] for row in rows}) > 100


shares = st.sampled_from([0, 0.3, 1])


@given(
    st.lists(st.sampled_from([2, 10, 11, 12, 13]), min_size=2, max_size=40),
    st.fixed_dictionaries(dict.fromkeys(["permute", "rotate", "infill", "mask", "delete"], shares)),
    st.integers(0, 99),
)
def test_any_combination_fits_and_keeps_the_ends_of_documents(tokens, noisers, seed):
    window = Window(np.array(tokens), np.array(tokens) == 10, np.array(tokens) > 0)
    first, again = (
        Denoising(**noisers).row(window, VOCABULARY, np.random.default_rng(seed)) for _ in range(2)
    )
    assert np.array_equal(first["input"], again["input"])
    assert window.tokens.tolist() == tokens
    assert len(first["input"]) <= len(first["original"]) <= len(tokens) + 2
    assert (first["input"] == 2).sum() == (first["original"] == 2).sum()


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Dr. Smith came. ", "He left."]),
        ("pt", ["O Art. 5º consta a fls. 12 dos autos. ", "Nada mais."]),
        ("en", ["今日は晴れ。", "明日は雨。"]),
        ("en", ["A title\n", "Wrapped prose that\ngoes on."]),
    ],
)
def test_sentences_split_where_a_reader_would(language, sentences):
    assert sentence_starts("".join(sentences), language) == [0, len(sentences[0])]
