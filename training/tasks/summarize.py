"""`summarize`: write a summary, scored by `rouge_score`."""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from data_prep.corpus.sentences import sentence_starts
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from training.tasks import writing
from training.tasks.finetune import FineTuning, Prediction, Scores
from training.tasks.words import WORD

_METRICS = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


class _AnyScriptTokenizer:
    """The tokenizer of `rouge_score` keeps only a–z and digits. On those, this gives the same."""

    def tokenize(self, text: str) -> list[str]:
        return WORD.findall(unicodedata.normalize("NFC", text).lower())


def score(
    head: Head, examples: Sequence[Example], found: list[Prediction], language: str
) -> Scores:
    from rouge_score.rouge_scorer import RougeScorer

    def in_lines(text: str) -> str:
        """One sentence on each line, which is how ROUGE-Lsum finds them."""
        edges = pairwise([0, *sentence_starts(text, language)[1:], len(text)])
        return "\n".join(text[start:end] for start, end in edges)

    scorer = RougeScorer(_METRICS, tokenizer=_AnyScriptTokenizer())
    scores = [
        scorer.score_multi(map(in_lines, writing.references(example)), in_lines(each["prediction"]))
        for example, each in zip(examples, found, strict=True)
    ]
    return {name: 100 * fmean(each[name].fmeasure for each in scores) for name in _METRICS}


TASK = FineTuning(writing.loss, writing.predict, score, scoring_len=1024)
