"""Repairs a document, and puts it through the filters."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np

from data_prep.errors import InputError
from data_prep.filters import FILTERS, language
from data_prep.filters.addresses import MaskAddresses
from data_prep.filters.base import Rule, Score, UsersRule, Verdict
from data_prep.filters.basic import OVERLAP, is_blank, ngram_hashes, overlaps
from data_prep.filters.classifier import Classifier
from data_prep.io import storage
from data_prep.readers.base import Reading
from data_prep.readers.reading import records
from data_prep.readers.sources import Source
from data_prep.readers.text import open_text
from data_prep.settings import CLEANING, DataSettings

OTHER_LANGUAGE = "other_language"
FILTERING = frozenset(CLEANING) - {"repair", "dedup", "languages", "language_threshold"}
"""The keys that held-out text is spared."""
_PLAIN = re.compile(r"[ -~\t\n]*")


def repaired(text: str) -> str:
    import ftfy

    if _PLAIN.fullmatch(text):
        return text
    # Only what is broken: curly quotes, wide letters and HTML entities may well be meant.
    return ftfy.fix_text(text, uncurl_quotes=False, fix_character_width=False, unescape_html=False)


def masked(text: str, data: DataSettings) -> str:
    """The text after the recipe's `mask_addresses` alone, for what is shown without being kept."""
    for rule in data.rules:
        if isinstance(rule, MaskAddresses):
            text = rule.judge(text, None).text
    return text


def read_text(url: str) -> str:
    """The text of a file that a rule needs."""
    if storage.kind(url) != "file":
        raise InputError(f"data.filters: {url} is not a file")
    with open_text(url, DataSettings.model_validate({})) as file:
        return file.read().removeprefix("\ufeff")


def loaded_by_rules(data: DataSettings, work: str | None = None) -> Iterator[str]:
    """What each rule that needs a file takes in. Models are copied into the workers' folder."""
    for number, rule in enumerate(data.rules):
        if isinstance(rule, Classifier):
            yield rule.send(storage.join(work, f"model-{number}")) if work else rule.folder
        elif rule.needed_file:
            yield read_text(rule.needed_file)


def edits_held_out(rule: Rule) -> bool:
    """Whether its edits may hide something, and so are made in the held-out text too."""
    return isinstance(rule, MaskAddresses | UsersRule)


class Cleaning:
    """All that the settings do to one document. Duplicates are found later."""

    def __init__(
        self, data: DataSettings, evaluation: np.ndarray | None = None, sent: Iterable[str] = ()
    ) -> None:
        """Without `evaluation_hashes`, nothing overlaps. A worker is `sent` the rules' files."""
        self.data, self._evaluation, self._rules = data, evaluation, data.rules
        self._filters = [kind.model_validate(dict(data)) for kind in FILTERS.values()]
        texts = sent or loaded_by_rules(data)
        for rule, text in zip((r for r in self._rules if r.needed_file), texts, strict=True):
            rule.load(text)
        self._languages = set(map(language.standard, data.languages))
        self._rules_drop = True

    def __call__(
        self,
        text: str,
        url: str | None = None,
        label: str | None = None,
        scored: Callable[[Score], None] = lambda _: None,
    ) -> Verdict:
        """`label` is the language that a crawl gives the document. Each model calls `scored`."""
        text = repaired(text) if self.data.repair else text
        reason = None
        if (self._rules or self._languages) and not is_blank(text):
            text, reason = self._apply_rules(text, url, label, scored)
        reason = reason or ("empty" if is_blank(text) else None)
        for each in self._filters:
            reason = reason or each.reason(text)
        if not reason and self._evaluation is not None and overlaps(text, self._evaluation):
            reason = OVERLAP
        return Verdict(text, reason)

    def edited(self, text: str) -> str:
        """One message of a conversation, after the edits that held-out text gets too."""
        text = repaired(text) if self.data.repair else text
        for rule in filter(edits_held_out, self._rules):
            text = rule.judge(text, None).text
        return text

    def without_models(self) -> "Cleaning":
        """A quick one, for a sample."""
        other = copy.copy(self)
        other._rules = [rule for rule in self._rules if not isinstance(rule, Classifier)]
        return other

    def for_held_out(self) -> "Cleaning":
        """One that drops only other languages, and has only the rules that edit such text."""
        return self._editing(self.data, FILTERING, filter(edits_held_out, self._rules))

    @classmethod
    def for_valid(cls, data: DataSettings) -> "Cleaning":
        """That of `data.valid`, which the user has chosen: it is only repaired and masked."""
        masks = (rule for rule in data.rules if isinstance(rule, MaskAddresses))
        return cls._editing(data, FILTERING | {"dedup", "languages"}, masks)

    @classmethod
    def _editing(
        cls, data: DataSettings, spared: frozenset[str], rules: Iterable[Rule]
    ) -> "Cleaning":
        """One without the `spared` keys, whose rules drop nothing."""
        defaults = DataSettings.model_validate({})
        other = cls(data.model_copy(update={key: getattr(defaults, key) for key in spared}))
        other._rules, other._rules_drop = list(rules), False
        return other

    def _apply_rules(
        self, whole: str, url: str | None, label: str | None, scored: Callable[[Score], None]
    ) -> Verdict:
        identified = cache(partial(language.identify, whole, label, self.data.language_threshold))
        if self._languages and identified() not in self._languages:
            return Verdict(whole, OTHER_LANGUAGE)
        text = whole
        for rule in self._rules:
            if isinstance(rule, Classifier):
                scored(score := rule.score(text))
                verdict = Verdict(text, rule.reason_for(score))
            else:
                verdict = rule.judge(text, url)
            if verdict == (text, None) or (rule.for_english and identified() not in ("en", None)):
                continue
            if verdict.reason and self._rules_drop:
                return Verdict(whole, f"{rule.prefix}:{verdict.reason}")
            text = verdict.text
        return Verdict(text)


def english_rules(data: DataSettings) -> list[str]:
    """The names of the rules that documents in other languages will meet, and pass."""
    if {code.partition("-")[0] for code in data.languages} in ({"en"}, {"eng"}):
        return []
    return [rule.name for rule in data.rules if rule.for_english]


def evaluation_hashes(excluded: Iterable[Source], data: DataSettings) -> np.ndarray:
    """The sorted n-gram hashes of every string in the files, in whichever field it stands."""
    defaults = DataSettings.model_validate({"max_record_chars": data.max_record_chars})
    found = [np.zeros(0, np.uint64)]
    for file in excluded:
        before = len(found)
        for record in records(Reading(file.url, defaults, everything=True)):
            if record.problem:
                raise InputError(f"data.exclude: {record.place(file.url)}: {record.problem}")
            found.append(ngram_hashes(repaired(record.text) if data.repair else record.text))
        if not any(map(len, found[before:])):
            raise InputError(f"data.exclude: there is no text in {file.url}")
    return np.unique(np.concatenate(found))
