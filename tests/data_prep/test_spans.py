"""T5's span corruption, against the figures of its paper."""

import numpy as np
import pytest
from pytest import approx

from data_prep.objectives.base import Vocabulary, Window
from data_prep.objectives.spans import SpanCorruption

FIRST = 5000
VOCABULARY = Vocabulary(FIRST + 100, (), 2, 2, 1, tags=(1, *range(FIRST, FIRST + 100)))


def row_of(objective, length, seed=0):
    marks = np.zeros(length, bool)
    window = Window(np.arange(10, 10 + length), marks, marks)
    return objective.row(window, VOCABULARY, np.random.default_rng(seed))


def test_568_tokens_give_an_input_of_512_and_a_target_of_114():
    objective = SpanCorruption()
    assert objective.window(512) == (568, 568)
    row = row_of(objective, 568)
    assert (len(row["input"]), len(row["target"])) == (512, 114)
    assert objective.predicted == approx(114 / 512, abs=0.002)


@pytest.mark.parametrize(("mask", "span_mean"), [(0.15, 3), (0.5, 1), (0.01, 1000)])
@pytest.mark.parametrize("seq_len", [8, 33, 2048])
def test_the_target_restores_the_text_and_both_fit(mask, span_mean, seq_len):
    objective = SpanCorruption(mask=mask, span_mean=span_mean)
    longest, _ = objective.window(seq_len)
    for length in {*range(1, min(longest, 40)), longest}:
        row = row_of(objective, length, seed=length)
        given, target = (row[name][:-1] for name in ("input", "target"))
        _, *spans = np.split(target, np.flatnonzero(target >= FIRST))
        filling = {span[0]: span[1:].tolist() for span in spans}
        assert (
            list(filling) == given[given >= FIRST].tolist() == [*range(FIRST, FIRST + len(spans))]
        )
        assert all(filling.values())
        assert [x for token in given for x in filling.get(token, [token])] == [*row["original"]]
        assert max(len(given), len(target)) < seq_len
        assert row["input"][-1] == row["target"][-1] == VOCABULARY.eos
