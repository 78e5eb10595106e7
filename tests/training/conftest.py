import itertools
import math
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest

from data_prep.shards.manifest import Manifest
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from pipeline.run.folder import RunFolder
from tests.support import plain, prepare_once, small_recipe
from tests.training.pool import run_loop
from training import trackers
from training.checkpoint import checkpoints
from training.checkpoint.coordinator import CheckpointCoordinator
from training.job.train_job import TrainJob
from training.parallel.split import Parallelism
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

    def split(self, tensor=1, **others):
        return replace(self, job=replace(self.job, parallel=Parallelism(tensor, **others)))

    def train(self, pool, function=run_loop, *arguments):
        saved = checkpoints.latest_valid(self.job.checkpoints, print)
        job = replace(self.job, resume=saved.step if saved else 0)
        self.results = pool.call(function, job, *arguments)
        self.notes = self.results[0]
        coordinator = CheckpointCoordinator(job, trackers.of_run(self.folder), self.manifest.digest)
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
        manifest = prepare_once(recipe, pieces)
        return Run(recipe, manifest, jobs.train_job(recipe, RunFolder.at(recipe.out), manifest))

    return make


@pytest.fixture
def plain_run(new_run):
    """Makes prepared runs that a plain loop can follow."""

    def make(family, settings=None, **train):
        return new_run(family, plain(family) | (settings or {}), **train)

    return make


_TRAINED = {}


@pytest.fixture
def trained_run(new_run, pool, tmp_path_factory):
    """Makes runs that are trained already. Equal ones are trained once, and then copied."""

    def make(family, workers, **train):
        run = new_run(family, **train)
        key = repr((family, workers, train))
        if key in _TRAINED:
            shutil.copytree(_TRAINED[key], run.recipe.out, dirs_exist_ok=True)
            return run
        run.train(pool(workers))
        own = shutil.ignore_patterns("recipe.yaml", ".lacuna.json")  # they name their folder
        original = tmp_path_factory.mktemp("trained") / "run"
        _TRAINED[key] = shutil.copytree(run.recipe.out, original, ignore=own)
        return run

    return make


@pytest.fixture
def text(corpus):
    """The keys of one step on a little text."""
    data = {"data.input": corpus, "data.max_documents": 30, "data.holdout": 0.1, "data.seq_len": 32}
    return data | {"train.steps": 1, "train.batch_size": 5, "train.eval_examples": 4}
