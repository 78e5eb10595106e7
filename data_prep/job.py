"""A whole preparation: the user's files, or another run's clean tokens, to finished shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from data_prep.corpus import clean_tokens
from data_prep.corpus.build import Corpus
from data_prep.corpus.clean_tokens import Index
from data_prep.errors import InputError, RunError
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.io.secrets import hidden, hidden_url
from data_prep.objectives.base import Objective
from data_prep.readers.sources import Source
from data_prep.settings import DataSettings
from data_prep.shards.build import Sharding
from data_prep.shards.manifest import Manifest
from data_prep.shards.withheld import Withheld
from data_prep.steps import Step, WorkDir
from data_prep.tokenizer import folder as tokenizers


class Progress(NamedTuple):
    step: int
    title: str
    done: int
    items: int
    is_done: bool = False


class Errors(NamedTuple):
    """Workers leave their errors here for the driver, since runners mangle exceptions."""

    work_dir: WorkDir

    def clear(self) -> None:
        self.work_dir.forget("bad-input")
        self.work_dir.forget("error")

    def report(self, error: Exception) -> None:
        is_known = isinstance(error, InputError | RunError | OSError)
        name = "bad-input" if isinstance(error, InputError) else "error"
        storage.write_json(self.work_dir / name, hidden(str(error) if is_known else repr(error)))

    def latest(self, name: str = "error") -> str | None:
        """The last `bad-input`, or the last other `error`, which the runner may have got over."""
        url = self.work_dir / name
        return storage.read_json(url) if storage.exists(url) else None


@dataclass
class PrepJob:
    """The driver's view of the work. Only its steps and its `errors` go to a runner's workers."""

    sources: Sequence[Source]
    data: DataSettings
    objective: Objective
    seed: int
    run: RunPaths
    """Its tokenizer is finished, and its tokens and shards are to be written."""
    prepared: str | None = None
    """A finished folder of clean tokens, to use in place of `sources`."""
    resplit: bool = False
    """Whether the sentences in those tokens must be found again, for another language."""
    scored_like: str | None = None
    """Finished shards. If they were given a held-out text it serves, and else none does."""
    phases: dict[int, str] = field(default_factory=dict)
    """For each other sequence length that the same text is wanted in, the folder of its shards."""

    def __post_init__(self) -> None:
        self.run = RunPaths(self.run.shown, self.run.url)  # a subclass may not load on a worker
        self.vocabulary = tokenizers.vocabulary(self.run.tokenizer)

    def begin(self) -> list[Step]:
        """Clear away stale work, and give the steps that a runner must do, in their order."""
        data, objective, seed, run = self.data, self.objective, self.seed, self.run
        weights, finish_tokens = data.weights, None
        self.steps: list[Step] = []
        if index := Index.find(self.prepared) if self.prepared else None:
            key, self.bytes = index.key, index.size
            if list(map(storage.public, data.paths)) != list(map(hidden_url, index.paths)):
                weights = index.weights
        else:
            corpus = Corpus(self.sources, data, objective, seed, run)
            key, self.bytes = corpus.key, sum(source.size for source in self.sources)
            if not corpus.is_finished():
                self.steps, finish_tokens = corpus.begin(self.sources), corpus.finish
        weights = None if data.source_share else weights  # the loader then applies them
        tokens = self.prepared or run.tokens
        withheld = Withheld.find(data, run.url, self.scored_like)
        self._sharding = Sharding(
            tokens, key, data, weights, objective, seed, run, self.resplit, withheld, self.phases
        )
        self.steps += self._sharding.begin(finish_tokens)
        self.errors = Errors(self._sharding.work_dir)
        self.errors.clear()
        return self.steps

    def run_here(self) -> Manifest:
        """Do all of the work in this process, for a corpus too small to be worth a runner."""
        for step in self.begin():
            for item in step.items():
                step.do(item)
        return self.finish()

    def progress(self) -> Progress:
        """How far the job is. Raises if a worker has found bad input, which no retry mends."""
        if message := self.errors.latest("bad-input"):
            raise InputError(message)
        tallies = {each: each.tally() for each in {step.work_dir for step in self.steps}}
        for number, step in reversed(list(enumerate(self.steps))):
            done, planned = tallies[step.work_dir]
            items = step.work_dir.plan(step.name)["items"] if step.name in planned else []
            if items:
                is_done = step is self.steps[-1] and done[step.name] == len(items)
                return Progress(number, step.title, done[step.name], len(items), is_done)
        return Progress(0, self.steps[0].title, 0, 0)

    def finish(self) -> Manifest:
        """Write the manifests and delete the work files, once every step is done."""
        # The run's own is first: only that ties the recipe down, from which the phases' were made.
        folders = {self.data.seq_len: self.run.shards} | self.phases
        manifests = {url: self._sharding.manifest(seq_len) for seq_len, url in folders.items()}
        for url, manifest in manifests.items():
            manifest.verify(url, hashed_bytes=0)
        if not self.prepared:
            clean_tokens.FOLDER.finish(self.run.tokens)
        for url, manifest in manifests.items():
            manifest.save(url)
        return manifests[self.run.shards]
