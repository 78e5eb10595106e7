"""The steps from clean tokens to an objective's shards."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import repeat
from typing import Any

import numpy as np

from data_prep import cache_keys, cache_keys_v1, seeds
from data_prep.corpus import clean_tokens
from data_prep.corpus.clean_tokens import SENTENCE, WORD, Index
from data_prep.corpus.sentences import mark_sentences
from data_prep.corpus.stats import CorpusStats
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.objectives import online
from data_prep.objectives.base import CutAtSentences, Objective, Vocabulary
from data_prep.settings import DataSettings
from data_prep.shards import selection
from data_prep.shards.manifest import FOLDER, Manifest
from data_prep.shards.packing import shard_count, shard_windows
from data_prep.shards.stream import SPLITS, Extent, Stream, joined, sentence_lengths
from data_prep.shards.tars import Shard, write_shard
from data_prep.shards.windows import Listed, Strided, Windows, write_cuts
from data_prep.steps import Step, WorkDir
from data_prep.tokenizer.encoder import Lossless
from data_prep.tokenizer.folder import PIECES

Run = dict[str, Any]
"""A file of documents from one piece: its `name`, `split`, `times`, and what it holds."""


@dataclass(frozen=True, eq=False)
class Sharding:
    tokens: str
    key: str
    """That of the clean tokens."""
    data: DataSettings
    weights: list[float] | None
    objective: Objective
    seed: int
    tokenizer: str
    vocabulary: Vocabulary
    folder: str
    resplit: bool = False
    """Whether to find the sentences again, though the tokens have them marked."""

    @cached_property
    def board(self) -> WorkDir:
        inputs = cache_keys.of_shards(
            self.key, self.data, self.weights, self.objective, self.seed, self.vocabulary
        )
        old = WorkDir.within(self.folder, cache_keys_v1.shards_key(inputs))
        if not inputs["noiser"] and storage.exists(old.folder):  # that key holds no noiser's code
            return old
        return WorkDir.within(self.folder, cache_keys.key_of(inputs))

    @property
    def _copies(self) -> int:
        return self.objective.stored_copies(self.data)

    @property
    def _index(self) -> Index:
        return clean_tokens.index_of(self.tokens, self.key)

    def begin(self, finish_tokens: Callable[[], None] | None) -> list[Step]:
        """Keep what an interrupted run of this very work left, and clear away anything else."""
        if not storage.exists(self.board.folder):
            FOLDER.begin(self.folder)
        storage.remove_partials(self.folder)
        plan = partial(self._plan_selecting, finish_tokens)
        return [
            Step("select", "pieces arranged", self.board, plan, self._select),
            Step("write", "shards written", self.board, self._plan_shards, self._write),
        ]

    def _plan_selecting(self, finish_tokens: Callable[[], None] | None) -> dict[str, Any]:
        if finish_tokens:
            finish_tokens()
        index = self._index
        summary = CorpusStats(index.accounts).summary(range(len(index.files)))
        if (total := summary["kept"]["tokens"]) < 8:
            why = [f"{c['documents']:,} as {reason}" for reason, c in summary["dropped"].items()]
            raise InputError(
                f"the corpus is too small: it has {total} tokens"
                f"{', after dropping ' * bool(why)}{', '.join(why)}. Add more text."
            )
        rules = selection.make_rules(self.tokens, index, self.data.holdout, self.weights)
        return {
            "items": list(range(len(index.pieces))),
            "rules": rules,
            "pieces": list(index.pieces),
        }

    def _select(self, number: int) -> dict[str, Any]:
        plan, index, objective = self.board.plan("select"), self._index, self.objective
        documents = clean_tokens.read_documents(self.tokens, piece := plan["pieces"][number])
        kept = clean_tokens.read_kept(self.tokens, piece, index)
        starts = documents["tokens"].cumsum(dtype=np.int64) - documents["tokens"]
        entries = np.array([index.files[file]["entry"] for file in documents["file"].tolist()], int)
        tokens = self._marked(piece, documents["tokens"].astype(np.int64), entries)
        rules, accounts = selection.Rules(*plan["rules"]), CorpusStats()
        runs: list[Run] = []
        choices = selection.choose(
            documents, kept, entries, rules, accounts, self.seed, "mix", piece
        )
        for split, places, lengths, times, is_new in choices:
            if not len(places):
                continue
            stream = joined(tokens, starts[places], lengths, self.vocabulary.eos)
            storage.write(url := self.board / (name := f"{piece}-{len(runs)}"), stream.tobytes())
            run = {"name": name, "split": split, "times": times, "is_new": is_new}
            run |= {"documents": len(places), "tokens": len(stream) - len(places)}
            run |= {"sentences": 0, "entry": int(entries[places[0]])}
            if isinstance(objective, CutAtSentences):
                outlines = sentence_lengths(stream, lengths)
                run["sentences"] = sum(map(len, outlines))
                rng = seeds.generator(self.seed, "cuts", split, number)
                cuts = objective.cuts(outlines, objective.window(self.data.seq_len)[0], rng)
                run["cuts"] = write_cuts(url, cuts, entries[places].tolist())
            runs.append(run)
        return {"runs": runs, "accounts": list(accounts.rows())}

    def _marked(self, piece: str, lengths: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """A piece's tokens, with sentences marked if and only if the objective uses them."""
        tokens, objective = clean_tokens.read_tokens(self.tokens, piece), self.objective
        if objective.uses_sentences == self._index.sentences and not self.resplit:
            return tokens
        if not objective.uses_sentences:
            return tokens & ~SENTENCE
        encoder = Lossless(storage.read(storage.join(self.tokenizer, PIECES)))
        tokens, ids = tokens & ~SENTENCE, tokens % WORD
        languages = [objective.language(entry, self.data.language) for entry in entries.tolist()]
        mark_sentences(
            tokens, lengths, encoder.ends(ids), encoder.decode_many(ids, lengths), languages
        )
        return tokens

    def _plan_shards(self) -> dict[str, Any]:
        selected = self.board.results("select", self.board.plan("select")["items"])
        runs = [run for result in selected for run in result["runs"]]
        windows, _ = self._splits(runs)
        names = [
            f"{split}-{copy:03d}-{number:06d}.tar"
            for split, copies in (("train", self._copies), ("valid", 1))
            for copy in range(copies)
            for number in range(shard_count(windows[split]))
        ]
        mixed_out = [row for result in selected for row in result["accounts"]]
        return {"items": names, "runs": runs, "accounts": mixed_out}

    def _windows_of(self, runs: list[Run], split: str) -> Windows:
        length, stride = self.objective.window(self.data.seq_len)
        listed = isinstance(self.objective, CutAtSentences)
        extents = []
        for run in (run for run in runs if run["split"] == split):
            count = run["cuts"] if listed else run["tokens"] + run["documents"]
            extents += [Extent(self.board / run["name"], 0, count)] * run["times"]
        return (
            Listed(Stream(extents), stride) if listed else Strided(Stream(extents), length, stride)
        )

    def _splits(self, runs: list[Run]) -> tuple[dict[str, Windows], str]:
        """Each split's windows, and how validation was held out."""
        train, valid = (self._windows_of(runs, split) for split in SPLITS)
        total, share = _total(runs, "tokens"), self.data.holdout
        if not train.rows + valid.rows:
            raise InputError(f"the corpus is too small: it has {total} tokens. Add more text.")
        holdout, learnt = "documents" if share else "none", ["train"]
        too_much = selection.is_too_much(_total(runs, "tokens", "valid"), total, share)
        if share and (too_much or not valid.rows or not train.rows):
            # Too few documents to hold out by chance: take the end of the text.
            (train, valid), holdout, learnt = train.split_tail(valid, share), "tail", list(SPLITS)
        self.objective.check(_total(runs, "documents", *learnt), _total(runs, "sentences", *learnt))
        return {"train": train, "valid": valid}, holdout

    @cached_property
    def _planned(self) -> tuple[dict[str, Windows], str]:
        return self._splits(self.board.plan("write")["runs"])

    def _write(self, name: str) -> dict[str, Any]:
        objective, (split, copy, number) = self.objective, name.removesuffix(".tar").split("-")
        key = (self.seed, split, int(copy))
        numbered = shard_windows(self._planned[0][split], int(number), objective.wants_other, *key)
        if objective.online:
            rows = (online.to_row(window) for _, window in numbered)
            widths = online.widths(objective, self.data.seq_len)
        else:
            examples = [example for example, _ in numbered]
            rngs = seeds.generators(examples, *key, "noise")
            rngs = rngs if objective.noisy else repeat(next(rngs))  # one takes longer than a row
            rows = (
                objective.row(window, self.vocabulary, rng)
                for (_, window), rng in zip(numbered, rngs, strict=False)
            )
            widths = objective.widths(self.data.seq_len)
        limit = max(self.vocabulary.size, self.data.seq_len)  # rows hold ids and places
        return asdict(write_shard(self.folder, name, rows, widths, limit))

    def manifest(self) -> Manifest:
        plan, index, (windows, holdout) = self.board.plan("write"), self._index, self._planned
        copies: dict[str, list[Shard]] = {}
        for result in self.board.results("write", plan["items"]):
            copies.setdefault(result["name"].rpartition("-")[0], []).append(Shard(**result))
        runs = plan["runs"]
        documents, tokens = _total(runs, "documents"), _total(runs, "tokens")
        held = {name: _total(runs, name, "valid") for name in ("documents", "tokens")}
        if holdout == "tail":
            tail = windows["valid"]
            found = (window.tokens[: tail.stride] for window, _ in tail.read([(0, tail.rows)]))
            held = {
                "documents": 0,
                "tokens": sum(int((t != self.vocabulary.eos).sum()) for t in found),
            }
        rest = {"documents": documents - held["documents"], "tokens": tokens - held["tokens"]}
        splits = {"train": rest, "valid": held}
        accounts = CorpusStats([*index.accounts, *plan["accounts"]])
        return Manifest(
            documents=documents,
            tokens=tokens,
            splits={split: {**splits[split], "rows": windows[split].rows} for split in SPLITS},
            holdout=holdout,
            sources=[file | accounts.summary([n]) for n, file in enumerate(index.files)],
            seq_len=self.data.seq_len,
            vocabulary=self.vocabulary,
            train=[copies[f"train-{copy:03d}"] for copy in range(self._copies)],
            valid=copies.get("valid-000", []),
            inputs=[self._input(entry, accounts, runs) for entry in range(len(index.paths))],
        )

    def _input(self, entry: int, accounts: CorpusStats, runs: list[Run]) -> dict[str, Any]:
        files = (n for n, file in enumerate(self._index.files) if file["entry"] == entry)
        described = {"path": self._index.paths[entry], **accounts.summary(files)}
        if not self.weights:
            return described
        own = (run for run in runs if run["split"] == "train" and run["entry"] == entry)
        mixed = sum(run["tokens"] * run["times"] for run in own)
        rate = self.board.plan("select")["rules"][2][entry]
        return described | {"weight": self.weights[entry], "times": rate, "mixed_tokens": mixed}


def _total(runs: list[Run], name: str, *splits: str) -> int:
    """Without repeats."""
    return sum(run[name] for run in runs if run["is_new"] and run["split"] in (splits or SPLITS))
