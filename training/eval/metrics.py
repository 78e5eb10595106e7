"""Each task's scores, from 0 to 100, by the standard packages."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise, zip_longest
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
        tags = [[head.labels[index] for index in row] for row in given]
        return _entities(head, tags, predicted)
    if head.task == "choice":
        return {"accuracy": 100 * fmean(p["index"] == g for p, g in zip(found, given, strict=True))}
    if head.task == "qa":
        return _answers(examples, predicted, language)
    given = [[label] if isinstance(label, str) else label for label in given]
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


def _entities(head: Head, given: list[list[str]], predicted: list[list[str]]) -> Scores:
    from seqeval import metrics

    accuracy = {"accuracy": 100 * metrics.accuracy_score(given, predicted)}
    if head.is_numbered:  # nothing says which tag is no entity
        return accuracy
    iobes = _as_iobes(head.labels)
    given = [[iobes[tag] for tag in tags] for tags in given]
    predicted = [[iobes[tag] for tag in tags] for tags in predicted]
    return {
        "f1": 100 * float(metrics.f1_score(given, predicted, zero_division=0)),
        "precision": 100 * float(metrics.precision_score(given, predicted, zero_division=0)),
        "recall": 100 * float(metrics.recall_score(given, predicted, zero_division=0)),
        **accuracy,
    }


_OUTSIDE = ("O", "o", "0")
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
"""The IOBES letter for each letter of IOB, IOE, BILOU, BMES and BMEWO."""
_ROLE = f"(?P<role>[{''.join(_ROLES)}])"
_SPAN_TAG = regex.compile(rf"(?i){_ROLE}([-_](?P<type>.+))?|(?P<type>.+)[-_]{_ROLE}")


def _as_iobes(names: Sequence[str]) -> dict[str, str]:
    """Each tag of a model in the one spelling that `seqeval` reads. Its scheme is decided once."""
    inside = [name for name in names if name not in _OUTSIDE]
    matches = [match for match in map(_SPAN_TAG.fullmatch, inside) if match]
    is_span_like = any(match["type"] or match["role"] in "BbIi" for match in matches)
    marks_spans = is_span_like and 2 * len(matches) > len(inside)
    # Without prefixes, a run of one tag is an entity. Without O too, each word stands alone.
    role = "I" if marks_spans or len(inside) < len(names) else "S"
    tags = dict.fromkeys(_OUTSIDE, "O") | {name: f"{role}-{name}" for name in inside}
    if marks_spans:
        tags |= {m.string: f"{_ROLES[m['role'].upper()]}-{m['type'] or '_'}" for m in matches}
    return tags


_ARTICLES = {
    "en": r"\b(a|an|the)\b",
    "es": r"\b(un|una|unos|unas|el|la|los|las)\b",
    "de": r"\b(ein|eine|einen|einem|eines|einer|der|die|das|den|dem|des)\b",
    "vi": r"\b(của|là|cái|chiếc|những)\b",
    "ar": "ال",
}
"""What MLQA leaves out of the answers of each language."""
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _answer_words(text: str, language: str | None) -> list[str]:
    """An answer normalised by SQuAD's rules if it is English, and by MLQA's otherwise."""
    text = text.lower().translate(_NO_PUNCTUATION)
    if language != "en":
        text = regex.sub(r"\p{P}", "", text)
        text = regex.sub(f"[{_UNSPACED}]", r" \g<0> ", text)
    if language in _ARTICLES:
        text = re.sub(_ARTICLES[language], " ", text)
    return text.split()


def _is_mostly_latin(text: str) -> bool:
    words = [word for word in _WORD.findall(text) if word[0].isalpha()]
    return 2 * sum(bool(regex.match(r"\p{Latin}", word)) for word in words) >= len(words)


def _overlap(gold: list[str], predicted: list[str]) -> float:
    shared = (Counter(gold) & Counter(predicted)).total()
    return 2 * shared / (len(gold) + len(predicted)) if gold or predicted else 1


def _answers(examples: Sequence[Example], predicted: list[str], language: str) -> Scores:
    """Each prediction is scored against the nearest of its question's answers."""
    exact, overlaps = [], []
    for example, answer in zip(examples, predicted, strict=True):
        # English is the default, and a passage in another script is not English.
        rules = None if language == "en" and not _is_mostly_latin(example.text) else language
        golds = [_answer_words(text, rules) for text, _ in example.label]
        golds = [gold for gold in golds if gold] or [[]]
        words = _answer_words(answer, rules)
        exact.append(words in golds)
        overlaps.append(max(_overlap(gold, words) for gold in golds))
    return {"exact_match": 100 * fmean(exact), "f1": 100 * fmean(overlaps)}


class _Words:
    """`rouge_score`'s own keeps only a–z and digits. On those, this gives the same."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def rouge(given: list[list[str]], predicted: list[str], language: str) -> Scores:
    from rouge_score.rouge_scorer import RougeScorer

    def in_lines(text: str) -> str:
        edges = pairwise([0, *sentence_starts(text, language)[1:], len(text)])
        return "\n".join(text[start:end] for start, end in edges)

    kinds = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    scorer = RougeScorer(kinds, tokenizer=_Words())
    scores = [
        scorer.score_multi(list(map(in_lines, references)), in_lines(summary))
        for references, summary in zip(given, predicted, strict=True)
    ]
    return {kind: 100 * fmean(score[kind].fmeasure for score in scores) for kind in kinds}


def bleu(given: list[list[str]], predicted: list[str]) -> Scores:
    from sacrebleu.metrics import BLEU

    scorer = BLEU(tokenize=_bleu_tokenizer("".join(chain(*given))), force=True)
    streams = list(zip_longest(*given))  # None where an example has fewer references
    return {"bleu": min(100.0, scorer.corpus_score(predicted, streams).score)}


def _bleu_tokenizer(references: str) -> str:
    """The name of the `sacrebleu` tokenizer for the references' script."""
    unspaced = "".join(regex.findall(f"[{_UNSPACED}]", references))
    if len(unspaced) <= len(references) / 3:
        return "13a"
    is_chinese = len(regex.findall(r"\p{Han}", unspaced)) > 0.9 * len(unspaced)
    return "zh" if is_chinese else "char"
