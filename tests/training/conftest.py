import itertools
import math
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest

from data_prep.shards.manifest import Manifest
from pipeline.recipe.schema import Recipe
from pipeline.resolve.settings import Preparation, Training
from pipeline.run.folder import RunFolder
from pipeline.run.provenance import Provenance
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
    def folder(self):
        return RunFolder.at(self.recipe.out)

    @property
    def metrics(self):
        return self.folder.metrics

    def changed(self, **train):
        job = replace(self.job, train=self.job.train.model_copy(update=train))
        return replace(self, job=job)

    def train(self, pool, function=run_loop, *arguments):
        saved = checkpoints.latest_valid(self.job.checkpoints, print)
        job = replace(self.job, resume=saved.step if saved else 0)
        self.results = pool.call(function, job, *arguments)
        self.notes = self.results[0]
        coordinator = CheckpointCoordinator(job, self.folder, self.manifest.digest)
        for event in itertools.chain(*pool.events):
            coordinator.receive(event)
        return self

    def column(self, name):
        return [record.get(name) for record in read_metrics(self.metrics)]

    def gradient(self):
        """The first step's, up to a factor, as one vector: it is the first of Adam's moments."""
        saved = checkpoints.Checkpoint.open(self.job.checkpoints, 1)
        sizes = {name: math.prod(shape) for name, shape in saved.shapes.items()}
        return np.concatenate([saved.read(f"{name}/exp_avg", 0, n) for name, n in sizes.items()])

    def weights(self, step=None):
        saved = checkpoints.Checkpoint.open(self.job.checkpoints, step or self.job.train.steps)
        return {name: saved.weight(name) for name in saved.shapes}


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Fills a run's folder by `make()` the first time that a key is given, and then by copying."""
    originals = {}

    def fill(folder, key, make):
        if key in originals:
            shutil.copytree(originals[key], folder, dirs_exist_ok=True)
            return
        make()
        original = tmp_path_factory.mktemp("original")
        own = shutil.ignore_patterns("recipe.yaml", ".lacuna.json")  # they name their folder
        originals[key] = shutil.copytree(folder, original, ignore=own, dirs_exist_ok=True)

    return fill


@pytest.fixture
def new_run(tmp_path, corpus, pieces, made_once):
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
        folder = RunFolder.at(recipe.out)
        made_once(folder.url, repr(Preparation.of(recipe)), lambda: prepare(recipe, pieces))
        folder.record(Provenance(recipe.to_yaml()))
        manifest = Manifest.load(folder.shards)
        return Run(recipe, manifest, Training.of(recipe).job(folder, manifest))

    return make


@pytest.fixture
def trained_run(new_run, made_once, pool):
    """Makes runs that are trained already. Each is a copy, which a test may change."""

    def make(family, workers, **train):
        run = new_run(family, **train)
        made_once(run.recipe.out, repr((family, workers, train)), lambda: run.train(pool(workers)))
        return run

    return make
