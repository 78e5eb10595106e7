"""The steps from clean tokens to an objective's shards."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from data_prep import cache_keys, seeds
from data_prep.corpus import clean_tokens, unfiltered
from data_prep.corpus.clean_tokens import BAD, SENTENCE, TOKEN, WORD, CorpusStats, Index
from data_prep.corpus.sentences import mark_sentences
from data_prep.errors import InputError
from data_prep.filters.basic import OVERLAP
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.objectives import blocks
from data_prep.objectives.base import CutAtSentences, Objective, Spans
from data_prep.settings import DataSettings
from data_prep.shards import selection, windows, withheld
from data_prep.shards.manifest import FOLDER, Manifest, listed_or_stored, part_names
from data_prep.shards.selection import Choice, Piece, Rules
from data_prep.shards.tars import Shard, write_shard
from data_prep.shards.windows import Extent, ListedWindows, Stream, StridedWindows, Windows
from data_prep.shards.withheld import Withheld
from data_prep.steps import Step, WorkDir
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.encoder import Lossless

TokenFile = dict[str, Any]
"""A work file of one piece's documents: its `name`, `split`, `part`, `times`, and counts."""
Splits = dict[str, list[Windows]]
"""The windows of each part of each split. No row or shard holds text of two parts."""
SPLITS = ("train", "valid")
_MOST_SEARCHED = 1 << 25
"""One process searches so many tokens for copies of the end that a small source holds out."""
_TOO_SMALL = "the corpus is too small: it has {} tokens{}. Add more text."


@dataclass(eq=False)
class Sharding:
    """Splits and mixes clean tokens, cuts them into windows, and writes those as a run's shards."""

    tokens: str
    tokens_key: str
    data: DataSettings
    weights: list[float] | None
    objective: Objective
    seed: int
    run: RunPaths
    resplit: bool
    """Whether to find the sentences again, though the tokens have them marked."""
    withheld: Withheld
    phases: dict[int, str]
    """The folders for shards of other lengths, which are cut from the same token files."""

    def __post_init__(self) -> None:
        self.vocabulary = tokenizers.vocabulary(self.run.tokenizer)
        self._opening = self.objective.opening(self.vocabulary)
        self._copies = self.objective.stored_copies(self.data)
        self._has_valid = "valid" in self.withheld.checksums
        self._share = 0 if self._has_valid else self.data.holdout  # of the corpus, that is held out
        self._folders = self.phases | {self.data.seq_len: self.run.shards}
        self._plans: dict[int, tuple[Splits, str]] = {}

    @property
    def _index(self) -> Index:
        return clean_tokens.index_of(self.tokens, self.tokens_key)

    def begin(self, finish_tokens: Callable[[], None] | None) -> list[Step]:
        """Delete what another key has left, and give the steps."""
        inputs = self.tokens_key, self.data, self.weights, self.objective, self.seed
        described = cache_keys.of_shards(*inputs, self.vocabulary, self.withheld.checksums)
        key = cache_keys.key_of(described | {"phases": sorted(self.phases)})
        self._work_dirs = {n: WorkDir.begin(FOLDER, url, key) for n, url in self._folders.items()}
        self.work_dir = self._work_dirs[self.data.seq_len]
        if finish_tokens:  # making this plan is what finishes the tokens
            self.work_dir.forget("done/plan-select")
        if self.withheld.checksums:  # here, so that a fault in it shows before the long work
            given = self.objective.language(0, self.data.language), self.run, self.work_dir
            self.work_dir.once("withhold", partial(self.withheld.store, *given))
        plan = partial(self._plan_selecting, finish_tokens)
        steps = [Step("select", "pieces arranged", self.work_dir, plan, self._select)]
        for seq_len, work_dir in self._work_dirs.items():
            title = f"shards of length {seq_len} written" if self.phases else "shards written"
            work = partial(self._plan_shards, seq_len), partial(self._write, seq_len)
            steps.append(Step("write", title, work_dir, *work))
        return steps

    def _plan_selecting(self, finish_tokens: Callable[[], None] | None) -> dict[str, Any]:
        if finish_tokens:
            finish_tokens()
        index = self._index
        summary = CorpusStats(index.accounts).summary(*range(len(index.paths)))
        total = summary["kept"]["tokens"]
        if total < 8:
            why = [f"{c['documents']:,} as {reason}" for reason, c in summary["dropped"].items()]
            after = f", after dropping {', '.join(why)}" if why else ""
            raise InputError(_TOO_SMALL.format(total, after))
        rules = selection.make_rules(self.tokens, index, self._share, self.weights)
        if self.data.source_share:
            rules = rules._replace(rates=[1] * len(index.paths))
        pieces, valid = list(index.pieces), list(self._valid_files())
        return {"items": list(range(len(pieces))), "rules": rules, "pieces": pieces, "valid": valid}

    @property
    def _rules(self) -> Rules:
        return Rules(*self.work_dir.plan("select")["rules"])

    def _select(self, number: int) -> dict[str, Any]:
        """Write a piece's documents into a token file for each part and each rate of the mix."""
        name, rules, stats = (
            self.work_dir.plan("select")["pieces"][number],
            self._rules,
            CorpusStats(),
        )
        clean = self._read(name, False, stats)
        scored = self._read(name, True, CorpusStats()) if rules.is_unfiltered else clean
        held, tokens = list(selection.held_out(scored, rules)), scored.tokens
        if rules.instead and self.objective.uses_sentences:  # it may begin within a sentence
            tokens = tokens.copy()
            for choice in held:
                tokens[choice.starts] |= SENTENCE | WORD
        learnt = selection.learnt(clean, rules, stats, self.seed, "mix", name)
        chosen = [(tokens, each) for each in held]
        chosen += [(clean.tokens, each) for each in learnt if len(each.starts)]
        files = [self._token_file(f"{name}-{n}", number, *each) for n, each in enumerate(chosen)]
        lengths = rules.held(clean.documents, clean.entries)[clean.kept]
        whole = lengths == clean.documents["tokens"][clean.kept]
        kept = {"documents": int(whole.sum()), "tokens": int(lengths.sum())}
        beyond = {unit: _total(files, unit, "valid") - count for unit, count in kept.items()}
        return {"files": files, "accounts": stats.rows(), "beyond_kept": beyond}

    def _read(self, name: str, is_unfiltered: bool, stats: CorpusStats) -> Piece:
        """A piece without the withheld passages, which go into `stats`."""
        documents, kept = selection.read_piece(self.tokens, self._index, name, is_unfiltered)
        entries = self._index.entries_of(documents["file"])
        name += unfiltered.SUFFIX * is_unfiltered
        tokens = self._marked(name, documents["tokens"].astype(np.int64), entries)
        if self.withheld.checksums:
            hashes, before = withheld.load_hashes(self.work_dir), documents["tokens"]
            tokens, left = withheld.without(tokens, before, hashes)
            for at in np.flatnonzero(kept & (left < before)):
                file, cut = int(documents["file"][at]), int(before[at] - left[at])
                stats.drop(file, OVERLAP, int(not left[at]), cut)
            documents, kept = documents.copy(), kept & (left > 0)
            documents["tokens"] = left
        return Piece(documents, kept, entries, tokens)

    def _token_file(self, name: str, number: int, tokens: np.ndarray, choice: Choice) -> TokenFile:
        """Write some documents of the piece with this `number`, each within its special tokens."""
        split, starts, lengths, entries, part, times, is_new = choice
        first, end = np.array(self._opening, TOKEN), np.array([self.vocabulary.eos], TOKEN)
        spans = zip(starts.tolist(), lengths.tolist(), strict=True)
        stream = np.concatenate([x for at, n in spans for x in (first, tokens[at : at + n], end)])
        storage.write(self.work_dir / name, stream.tobytes())
        file = {"name": name, "split": split, "times": times, "is_new": is_new, "sentences": 0}
        file |= {"part": part, "documents": len(lengths), "tokens": int(lengths.sum())}
        file["length"] = len(stream)
        if isinstance(self.objective, CutAtSentences):
            sentences = _sentences(stream, lengths)
            counts: dict[str, int] = {}
            for seq_len in self._folders:
                longest, _ = self.objective.window(seq_len)
                rng = seeds.generator(self.seed, "cuts", split, number)
                cuts = self.objective.cuts(sentences, longest, rng)
                windows.write_cuts(self.work_dir / name, longest, cuts, entries)
                counts[str(seq_len)] = len(cuts.starts)
            file |= {"sentences": len(sentences.starts), "cuts": counts}
        return file

    def _valid_files(self) -> Iterator[TokenFile]:
        """Write the token files of `data.valid`."""
        for number, (name, documents, tokens) in enumerate(withheld.valid_pieces(self.run.shards)):
            tokens = tokens if self.objective.uses_sentences else tokens & ~SENTENCE
            starts, entries = clean_tokens.starts_of(documents), np.zeros(len(documents), int)
            for part in np.unique(documents["file"]).tolist():
                own = documents["file"] == part
                choice = Choice("valid", starts[own], documents["tokens"][own], entries[own], part)
                yield self._token_file(f"{name}-{part}", number, tokens, choice)

    def _marked(self, piece: str, lengths: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """A piece's tokens, with sentences marked if and only if the objective uses them."""
        objective = self.objective
        tokens = clean_tokens.read_tokens(self.tokens, piece)
        if objective.uses_sentences == self._index.sentences and not self.resplit:
            return tokens
        tokens = tokens & ~SENTENCE
        if objective.uses_sentences:
            encoder = Lossless(tokenizers.load_pieces(self.run.tokenizer))
            ids = tokens % WORD
            texts = encoder.decode_many(ids, lengths)
            languages = [objective.language(n, self.data.language) for n in entries.tolist()]
            mark_sentences(tokens, lengths, encoder.ends(ids), texts, languages)
        return tokens

    def _plan_shards(self, seq_len: int) -> dict[str, Any]:
        files, beyond = [], Counter[str]()
        for result in self.work_dir.results("select"):
            files += result["files"]
            beyond.update(result["beyond_kept"])
        files += self.work_dir.plan("select")["valid"]
        splits, holdout = self._splits(files, seq_len)
        copies = self._copies_of_ends(files, splits, holdout)
        splits["train"] = [part.without(copies) for part in splits["train"]]
        names = [
            f"{split}-{copy:03d}-{number:06d}.tar"
            for split, count in (("train", self._copies), ("valid", 1))
            for copy in range(count)
            for number in range(sum(part.shards for part in splits[split]))
        ]
        return {"items": names, "files": files, "skipped": copies, "beyond_kept": beyond}

    def _copies_of_ends(self, files: list[TokenFile], splits: Splits, holdout: str) -> list[int]:
        """The training rows that repeat the held-out end of the text, or of a small source."""
        (train, *apart), valid, cut = splits["train"], splits["valid"], self._rules.cut_entries
        if holdout == "tail":
            return withheld.copies_of_tails(train, valid, train.rows)
        if apart or not cut or _total(files, "tokens") > _MOST_SEARCHED:
            return []
        stats = CorpusStats(self._index.accounts)
        sizes = self.weights or [stats.summary(n)["kept"]["tokens"] for n in range(len(valid))]
        rows = train.rows * sum(sizes[entry] for entry in cut) / sum(sizes)
        return withheld.copies_of_tails(train, [valid[entry] for entry in cut], rows)

    def _names(self, split: str) -> list[str]:
        """Those of a split's parts. It has none if its text is pooled."""
        paths = self._index.paths
        if split == "train":
            return part_names(paths) if self.data.source_share else []
        if self._has_valid:
            return self.withheld.names
        return part_names(paths) if self._rules.is_apart or len(paths) == 1 else []

    def _windows_of(self, files: list[TokenFile], split: str, seq_len: int) -> Windows:
        is_cut, extents = isinstance(self.objective, CutAtSentences), []
        for file in (each for each in files if each["split"] == split):
            length = file["cuts"][str(seq_len)] if is_cut else file["length"]
            extents += [Extent(self.work_dir / file["name"], 0, length)] * file["times"]
        kind = ListedWindows if is_cut else StridedWindows
        return kind(Stream(extents), *self.objective.window(seq_len))

    def _parts_of(self, files: list[TokenFile], split: str, seq_len: int) -> list[Windows]:
        count = len(self._names(split))
        groups = [[file for file in files if file["part"] == part] for part in range(count)]
        return [self._windows_of(group, split, seq_len) for group in groups or [files]]

    def _splits(self, files: list[TokenFile], seq_len: int) -> tuple[Splits, str]:
        """Each split's windows, and what validation holds."""
        train, valid = (self._windows_of(files, split, seq_len) for split in SPLITS)
        total, share, rules = _total(files, "tokens"), self._share, self._rules
        holdout = "file" if self._has_valid else "documents" if share else "none"
        may_join = share and not (rules.is_unfiltered or self.data.source_share)
        if not train.rows + (valid.rows if may_join else 0):
            left = total if may_join else _total(files, "tokens", "train")
            why = " besides the text that the run is scored on" if self.withheld.checksums else ""
            raise InputError(_TOO_SMALL.format(left, why))
        if self._has_valid and not valid.rows:
            raise InputError("data.valid has too little text for one row. Add more.")
        too_much = selection.is_too_much(_total(files, "tokens", "valid"), total, share)
        if may_join and ((too_much and not rules.is_apart) or not valid.rows or not train.rows):
            holdout = "tail"  # there are too few documents to hold some out by chance
            splits = {n: [w] for n, w in zip(SPLITS, train.split_tail(valid, share), strict=True)}
        else:
            splits = {split: self._parts_of(files, split, seq_len) for split in SPLITS}
        learnt = SPLITS if holdout == "tail" else ["train"]
        self.objective.check(*(_total(files, name, *learnt) for name in ("documents", "sentences")))
        return splits, holdout

    def _planned(self, seq_len: int) -> tuple[Splits, str]:
        if seq_len not in self._plans:
            plan = self._work_dirs[seq_len].plan("write")
            splits, holdout = self._splits(plan["files"], seq_len)
            splits["train"] = [part.without(plan["skipped"]) for part in splits["train"]]
            self._plans[seq_len] = splits, holdout
        return self._plans[seq_len]

    def _write(self, seq_len: int, name: str) -> dict[str, Any]:
        split, copy, number = name.removesuffix(".tar").split("-")
        objective = self.objective if split == "train" else self.objective.for_scoring()
        key = (self.seed, split, int(copy))
        parts = self._planned(seq_len)[0][split]
        firsts = [0, *accumulate(part.shards for part in parts)]
        at = bisect_right(firsts, int(number)) - 1
        numbered = parts[at].of_shard(int(number) - firsts[at], objective.wants_other, *key)
        rows = objective.stored_rows(numbered, self.vocabulary, *key, "noise")
        widths = objective.stored_widths(seq_len)
        limit = max(self.vocabulary.size, seq_len)  # rows hold ids and positions
        return asdict(write_shard(self._folders[seq_len], name, rows, widths, limit))

    def manifest(self, seq_len: int) -> Manifest:
        work_dir, index = self._work_dirs[seq_len], self._index
        splits, holdout = self._planned(seq_len)
        copies: dict[str, list[Shard]] = {}
        for result in work_dir.results("write"):
            copies.setdefault(result["name"].rpartition("-")[0], []).append(Shard(**result))
        files, beyond = (work_dir.plan("write")[name] for name in ("files", "beyond_kept"))
        documents, tokens = _total(files, "documents"), _total(files, "tokens")
        held = {name: _total(files, name, "valid") for name in ("documents", "tokens")}
        if holdout == "tail":
            borders = [*self._opening, self.vocabulary.eos]
            tail = splits["valid"][0].stretches()
            count = sum(int((~np.isin(ids, borders)).sum()) for ids, _ in tail)
            held = {"documents": 0, "tokens": count}
        rest = {"documents": documents - held["documents"], "tokens": tokens - held["tokens"]}
        if self._has_valid and (bad := self.work_dir.result("withhold")):
            held[BAD] = bad
        counts = {"train": rest, "valid": held}
        stats = CorpusStats(index.accounts)
        sources = listed_or_stored(self._sources(stats), self._folders[seq_len])
        rows = {split: [part.rows for part in splits[split]] for split in SPLITS}
        named = {s: names for s in SPLITS if len(names := self._names(s)) == len(rows[s])}
        return Manifest(
            documents=documents - beyond["documents"],
            tokens=tokens - beyond["tokens"],
            splits={split: {**counts[split], "rows": sum(rows[split])} for split in SPLITS},
            holdout=holdout,
            sources=sources,
            seq_len=seq_len,
            vocabulary=self.vocabulary,
            train=[copies[f"train-{copy:03d}"] for copy in range(self._copies)],
            valid=copies.get("valid-000", []),
            inputs=[self._input(entry, stats, files) for entry in range(len(index.paths))],
            withheld=self.withheld.checksums,
            parts={s: dict(zip(names, rows[s], strict=True)) for s, names in named.items()},
        )

    def _sources(self, totals: CorpusStats) -> Iterator[dict[str, Any]]:
        """What the manifest says of each file.

        What the mix has left out and what was withheld is added to its entry's `totals` too.
        """
        results = self.work_dir.results("select") if self.weights or self.withheld.checksums else ()
        left_out = (account for result in results for account in result["accounts"])
        waiting = next(left_out, None)  # they come in the files' order
        for number, file in enumerate(clean_tokens.read_files(self.tokens)):
            stats = CorpusStats((number, name, n, size) for name, n, size in file.pop("accounts"))
            while waiting and waiting[0] == number:
                stats.add(*waiting)
                totals.add(file["entry"], *waiting[1:])
                waiting = next(left_out, None)
            yield file | stats.summary(number)

    def _input(self, entry: int, stats: CorpusStats, files: list[TokenFile]) -> dict[str, Any]:
        """What the manifest says of one entry of `data.input`."""
        described = {"path": self._index.paths[entry], **stats.summary(entry)}
        if not self.weights:
            return described
        own = (file for file in files if file["split"] == "train" and file["part"] == entry)
        mixed = sum(file["tokens"] * file["times"] for file in own)
        weight, rates = self.weights[entry], self._rules.rates
        assert rates
        return described | {"weight": weight, "times": rates[entry], "mixed_tokens": mixed}


def _sentences(stream: np.ndarray, lengths: np.ndarray) -> Spans:
    """Those of the stream's documents, which have these `lengths`."""
    starts = np.flatnonzero(stream >= SENTENCE)
    counts = blocks.counts_in_rows(starts, lengths.astype(np.int64) + 1)
    ends = np.append(starts[1:], len(stream))
    ends[counts.cumsum() - 1] -= 1  # the end token
    return Spans(starts, ends, blocks.owners(counts))


def _total(files: list[TokenFile], count: str, *splits: str) -> int:
    """The sum of a count over these splits, or over both. Repeated text counts once."""
    return sum(f[count] for f in files if f["is_new"] and f["split"] in (splits or SPLITS))
