"""Scores, against values worked out on paper."""

import pytest
from pytest import approx
from rouge_score.rouge_scorer import RougeScorer

from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from training.eval.metrics import measure, rouge


def scores(task, given, predicted, **head):
    examples = [Example("here", label=label) for label in given]
    return measure(Head(task=task, **head), examples, [{"prediction": p} for p in predicted], "en")


@pytest.mark.parametrize(
    ("given", "predicted", "expected"),
    [
        ("a ação foi", "a ação", 80),
        ("ação", "aço", 0),
        ("今天下雨", "今天", 200 / 3),
        ("दिन रात", "दिन", 200 / 3),
    ],
)
def test_rouge_counts_words_of_any_script(given, predicted, expected):
    assert rouge([given], [predicted], "en")["rouge1"] == approx(expected)


def test_rouge_on_english_is_the_packages(texts):
    given, predicted = (text[:400].encode("ascii", "ignore").decode() for text in texts[:2])
    theirs = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(given, predicted)
    ours = rouge([given], [predicted], "en")
    assert [ours[kind] for kind in theirs] == approx([100 * s.fmeasure for s in theirs.values()])


def test_two_sentences_swapped():
    found = rouge(["The cat sat down. A dog ran off."], ["A dog ran off. The cat sat down."], "en")
    assert (found["rougeLsum"], found["rougeL"]) == (100, 50)


def test_bleu():
    precisions = 4 / 5 * 3 / 4 * 2 / 3 * 1 / 2
    for given, predicted in (("a b c d e", "a b c d x"), ("今天下大雨", "今天下大雪")):
        assert scores("translate", [given], [predicted])["bleu"] == approx(100 * precisions**0.25)


def test_entities_count_as_wholes_in_either_scheme():
    labels = ("O", "B-X", "I-X")
    found = scores(
        "tag", [["I-X", "I-X", "O", "I-X", "I-X"]], [["B-X", "I-X", "O", "B-X", "O"]], labels=labels
    )
    assert (found["f1"], found["accuracy"]) == approx((50, 40))
    assert (
        scores("tag", [["N", "N", "V", "V"]], [["N", "N", "N", "V"]], labels=("N", "V"))["f1"] == 75
    )


def test_answers():
    found = scores(
        "qa",
        [[["The red car", 0], ["van", 0]], [["a big dog", 0]], [], []],
        ["red car!", "dog", "", "x"],
    )
    assert found == approx({"exact_match": 50, "f1": 100 * (1 + 2 / 3 + 1) / 4})


def test_several_labels_and_numbers():
    found = scores("classify", [["a", "b"], ["a"]], [["a"], ["a"]], labels=("a", "b"), kind="multi")
    assert found == approx({"accuracy": 50, "f1": 80})
    found = scores("classify", ["1", "2", "3"], [1, 3, 2], labels=("score",), kind="regression")
    assert found == approx({"pearson": 50, "spearman": 50, "mse": 2 / 3}, abs=1e-4)
