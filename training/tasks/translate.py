"""`translate`: write a translation, scored by `sacrebleu`."""

from collections.abc import Sequence
from itertools import chain, zip_longest

import regex

from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from training.tasks import writing
from training.tasks.finetune import FineTuning, Prediction, Scores
from training.tasks.words import UNSPACED


def score(
    head: Head, examples: Sequence[Example], found: list[Prediction], language: str
) -> Scores:
    from sacrebleu.metrics import BLEU

    references = list(map(writing.references, examples))
    scorer = BLEU(tokenize=_tokenizer("".join(chain(*references))), force=True)
    streams = list(zip_longest(*references))  # None where an example has fewer references
    bleu = scorer.corpus_score([each["prediction"] for each in found], streams).score
    return {"bleu": min(100.0, bleu)}


def _tokenizer(references: str) -> str:
    """The name of the `sacrebleu` tokenizer for the references' script."""
    unspaced = len(UNSPACED.findall(references))
    if unspaced <= len(references) / 3:
        return "13a"
    is_chinese = len(regex.findall(r"\p{Han}", references)) > 0.9 * unspaced
    return "zh" if is_chinese else "char"


TASK = FineTuning(writing.loss, writing.predict, score)
