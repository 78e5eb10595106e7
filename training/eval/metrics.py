"""Each task's scores, from 0 to 100, by the standard packages."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
import regex

from data_prep.corpus.sentences import sentence_starts
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.labels import Labels

Scores = dict[str, Any]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+")


def measure(
    head: Head, examples: Sequence[Example], found: list[dict[str, Any]], language: str
) -> Scores:
    given, predicted = [e.label for e in examples], [each["prediction"] for each in found]
    if head.labels:
        given = list(map(Labels(head, by_index=True).of, examples))
    if head.task == "classify":
        return _classes(head, np.array(given), predicted)
    if head.task == "tag":
        return _entities([[head.labels[index] for index in row] for row in given], predicted)
    if head.task == "choice":
        return {"accuracy": 100 * fmean(p["index"] == g for p, g in zip(found, given, strict=True))}
    if head.task == "qa":
        return _answers(given, predicted)
    return rouge(given, predicted, language) if head.task == "summarize" else bleu(given, predicted)


def _classes(head: Head, given: np.ndarray, predicted: list[Any]) -> Scores:
    from scipy import stats
    from sklearn.metrics import accuracy_score, f1_score

    if head.kind == "regression":
        values = np.array(predicted).reshape(given.shape)
        varies = np.ptp(given, axis=0).all() and np.ptp(values, axis=0).all()
        columns = list(zip(given.T, values.T, strict=True))
        correlations = {
            name: 100 * fmean(of(*pair).statistic for pair in columns) if varies else None
            for name, of in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr))
        }
        return correlations | {"mse": float(np.square(given - values).mean())}
    if head.kind == "multi":
        gold, ours = given > 0.5, np.array([np.isin(head.labels, names) for names in predicted])
        f1 = f1_score(gold.ravel(), ours.ravel(), zero_division=0)
    else:
        gold, ours = given[:, 0], np.array(list(map(head.labels.index, predicted)))
        f1 = f1_score(
            gold, ours, average="binary" if head.outputs == 2 else "macro", zero_division=0
        )
    return {"accuracy": 100 * float(accuracy_score(gold, ours)), "f1": 100 * float(f1)}


def _entities(given: list[list[str]], predicted: list[list[str]]) -> Scores:
    from seqeval import metrics

    accuracy = 100 * metrics.accuracy_score(given, predicted)
    if not all(re.fullmatch("O|[BIES](-.+)?", tag) for tags in given for tag in tags):
        given, predicted = (  # tags that mark no spans, such as parts of speech: each word is one
            [[tag if tag == "O" else f"B-{tag}" for tag in tags] for tags in side]
            for side in (given, predicted)
        )
    kinds = {
        "f1": metrics.f1_score,
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
    }
    scores = {
        name: 100 * float(of(given, predicted, zero_division=0)) for name, of in kinds.items()
    }
    return scores | {"accuracy": accuracy}


def _answers(given: list[list[Any]], predicted: list[str]) -> Scores:
    """As SQuAD defines them: against the nearest answer, without case, punctuation and articles."""

    def words(text: str) -> list[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(an?|the)\b", " ", bare).split()

    def overlap(gold: list[str], ours: list[str]) -> float:
        shared = (Counter(gold) & Counter(ours)).total()
        return 2 * shared / (len(gold) + len(ours)) if gold or ours else 1

    golds = [[found for text, _ in answers if (found := words(text))] or [[]] for answers in given]
    pairs = list(zip(golds, map(words, predicted), strict=True))
    return {
        "exact_match": 100 * fmean(ours in known for known, ours in pairs),
        "f1": 100 * fmean(max(overlap(gold, ours) for gold in known) for known, ours in pairs),
    }


class _Words:
    """`rouge_score`'s own keeps only a–z and digits. On those, this gives the same."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def rouge(given: list[str], predicted: list[str], language: str) -> Scores:
    from rouge_score.rouge_scorer import RougeScorer

    def in_lines(text: str) -> str:
        edges = pairwise([0, *sentence_starts(text, language)[1:], len(text)])
        return "\n".join(text[start:end] for start, end in edges)

    kinds = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    scorer = RougeScorer(kinds, tokenizer=_Words())
    scores = [scorer.score(*map(in_lines, pair)) for pair in zip(given, predicted, strict=True)]
    return {kind: 100 * fmean(score[kind].fmeasure for score in scores) for kind in kinds}


def bleu(given: list[str], predicted: list[str]) -> Scores:
    from sacrebleu.metrics import BLEU

    text = "".join(given)
    unspaced = len(regex.findall(f"[{_UNSPACED}]", text)) > len(text) / 3
    scorer = BLEU(tokenize="char" if unspaced else "13a", force=True)
    return {"bleu": min(100.0, scorer.corpus_score(predicted, [given]).score)}
