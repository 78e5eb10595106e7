"""A whole preparation: the user's files, or another run's clean tokens, to finished shards."""

from dataclasses import dataclass
from typing import NamedTuple

from data_prep.corpus import clean_tokens
from data_prep.corpus.build import Corpus
from data_prep.corpus.clean_tokens import Index
from data_prep.errors import InputError, RunError
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.io.secrets import hidden
from data_prep.objectives.base import Objective, Vocabulary
from data_prep.readers.sources import Source, expand
from data_prep.settings import DataSettings
from data_prep.shards.build import Sharding
from data_prep.shards.manifest import Manifest
from data_prep.steps import Step
from data_prep.tokenizer import folder as tokenizers


class Progress(NamedTuple):
    step: int
    title: str
    done: int
    items: int


@dataclass
class PrepJob:
    sources: list[Source]
    data: DataSettings
    objective: Objective
    seed: int
    tokenizer: str
    vocabulary: Vocabulary
    folder: str
    prepared: str | None = None
    """A finished folder of clean tokens, to use in place of `sources`."""
    resplit: bool = False
    """Whether the sentences in those tokens must be found again, for another language."""

    def begin(self) -> list[Step]:
        """The steps that a runner must do, in their order."""
        data, run = self.data, self.folder.rpartition("/")[0]
        self._tokens, self.steps, finish = self.prepared or f"{run}/tokens", [], None
        if self.prepared and (index := Index.find(self.prepared)):
            same = list(map(storage.public, data.paths)) == index.paths
            key, weights = index.key, data.weights if same else index.weights
            self.bytes = sum(file["size"] for file in index.files)
        else:
            corpus = self._corpus(run)
            self.steps, finish = corpus.begin(), corpus.finish
            key, weights = corpus.key, data.weights
            self.bytes = sum(source.size for source in self.sources)
        self._sharding = Sharding(
            self._tokens,
            key,
            data,
            weights,
            self.objective,
            self.seed,
            self.tokenizer,
            self.vocabulary,
            self.folder,
            self.resplit,
        )
        if self.steps:  # making this plan is what finishes the tokens
            self._sharding.board.forget("done/plan-select")
        self.steps += self._sharding.begin(finish)
        self._sharding.board.forget("error")
        return self.steps

    def _corpus(self, run: str) -> Corpus:
        data, languages = self.data, None
        excluded = [
            f for p in data.exclude for f in expand(p, "data.exclude", None, run, lambda _: None)
        ]
        if self.objective.uses_sentences or not tokenizers.is_lossless(self.tokenizer):
            languages = [self.objective.language(n, data.language) for n in range(len(data.paths))]
        folders = self.tokenizer, self._tokens, RunPaths.at(run).dropped
        return Corpus(self.sources, excluded, data, languages, self.seed, *folders)

    @property
    def _error(self) -> str:
        return self._sharding.board / "error"

    def run_here(self) -> Manifest:
        """All of the work in this process, for a corpus too small to be worth a runner."""
        for step in self.begin():
            for item in step.items():
                step.do(item)
        return self.finish()

    def report(self, error: Exception) -> None:
        """Leave a worker's error where the driver finds it: runners mangle exceptions."""
        known = isinstance(error, InputError | RunError | OSError)
        storage.write_json(
            self._error,
            [isinstance(error, InputError), hidden(str(error) if known else repr(error))],
        )

    def progress(self) -> Progress:
        """How far the job is. Raises the error that a worker reported."""
        if storage.exists(self._error):
            users_fault, message = storage.read_json(self._error)
            raise InputError(message) if users_fault else RunError(f"data prep failed: {message}")
        board, now = None, Progress(0, self.steps[0].title, 0, 0)
        for number, step in reversed(list(enumerate(self.steps))):
            if step.board != board:
                done, planned = (board := step.board).tally()
            if step.name in planned and (items := step.board.plan(step.name)["items"]):
                return Progress(number, step.title, done[step.name], len(items))
        return now

    def is_done(self, now: Progress) -> bool:
        return now.step == len(self.steps) - 1 and now.done == now.items

    def finish(self) -> Manifest:
        """Write the manifest, which makes the shards count, and drop the work files."""
        manifest = self._sharding.manifest()
        manifest.verify_sizes(self.folder)
        if not self.prepared:
            clean_tokens.FOLDER.finish(self._tokens)
        manifest.save(self.folder)
        return manifest
