import itertools
from dataclasses import dataclass, replace

import pytest

from data_prep.shards.manifest import Manifest
from pipeline.recipe.schema import Recipe
from pipeline.resolve.settings import Training
from pipeline.run.folder import RunFolder
from tests.support import prepare, small_recipe
from tests.training.pool import run_loop
from training.checkpoint import checkpoints
from training.checkpoint.coordinator import CheckpointCoordinator
from training.job import TrainJob
from training.trackers.metrics import read_metrics


@dataclass
class Run:
    recipe: Recipe
    manifest: Manifest
    job: TrainJob

    @property
    def metrics(self):
        return f"{self.recipe.out}/metrics.jsonl"

    def changed(self, **train):
        job = replace(self.job, train=self.job.train.model_copy(update=train))
        return replace(self, job=job)

    def train(self, pool, function=run_loop, *arguments):
        saved = checkpoints.latest_valid(self.job.checkpoints, print)
        job = replace(self.job, resume=saved.step if saved else 0)
        self.results = pool.call(function, job, *arguments)
        self.notes = self.results[0]
        ledger = CheckpointCoordinator(job, self.metrics, self.manifest.digest)
        for event in itertools.chain(*pool.events):
            ledger.receive(event)
        return self

    def column(self, name):
        return [record.get(name) for record in read_metrics(self.metrics)]

    def weights(self, step=None):
        saved = checkpoints.Checkpoint.open(self.job.checkpoints, step or self.job.train.steps)
        return {name: saved.weight(name) for name in saved.shapes}


@pytest.fixture
def new_run(tmp_path, corpus, pieces):
    """Makes prepared runs of a small model."""
    numbers = itertools.count()

    def make(family, settings=None, **train):
        recipe = small_recipe(
            family,
            {"data.input": corpus, "data.max_documents": 40, "model.dropout": 0}
            | {"out": tmp_path / f"run{next(numbers)}", "train.steps": 20}
            | (settings or {})
            | {f"train.{key}": value for key, value in train.items()},
        )
        manifest = prepare(recipe, pieces)
        return Run(recipe, manifest, Training.of(recipe).job(RunFolder.at(recipe.out), manifest))

    return make
