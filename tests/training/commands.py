"""The commands' own code on a pool of workers: all of a run but Beam, Ray and the log."""

import itertools
import json
import random
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lacuna
from data_prep.tokenizer import folder as tokenizers
from pipeline import display, process
from pipeline.launch import ray_workers
from pipeline.recipe.file_keys import file_settings
from pipeline.resolve import defaults
from pipeline.resolve.run import ResolvedRun
from pipeline.run import log
from pipeline.stages import prepare
from pipeline.stages import run as stages
from tests.support import small_recipe, words
from tests.training.pool import run_loop
from tests.training.reference import first_weights, rough_weights
from training.eval import tasks
from training.export import huggingface
from training.trackers.metrics import read_metrics

QUICK = {"cluster.device": "cpu", "train.precision": "fp32", "model.dropout": 0}


class Commands:
    def __init__(self, folder, pool, pieces):
        self.folder, self._pool, self._pieces = folder, pool, pieces
        self._numbers, self.on_gpus = itertools.count(), False

    def path(self, name="run"):
        return self.folder / f"{name}{next(self._numbers)}"

    def model(self, family, rough=True, **settings):
        """An export, as if it had been pretrained."""
        folder = self.path("model")
        recipe = small_recipe(family, {"model.dropout": 0} | settings)
        draft = tokenizers.from_pieces(self._pieces)
        tokenizers.save(draft, recipe.objective, str(folder / "own"), "test")
        arch = recipe.architecture(vocabulary := tokenizers.vocabulary(str(folder / "own")))
        weights = (rough_weights if rough else first_weights)(arch)
        huggingface.write_weights(recipe.family, arch, weights.__getitem__, str(folder))
        huggingface.write_tokenizer(str(folder / "own"), arch, str(folder))
        huggingface.write_code(recipe.family, arch, str(folder))
        config = huggingface.config_of(recipe.family, arch, vocabulary) | {"lacuna_family": family}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def file(self, records):
        path = self.path("file").with_suffix(".jsonl")
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    def finetune(self, task, model, train, settings=None):
        given = {"model.init": model, "data.train": train, "data.valid": train}
        return self._run(defaults.task_tree, task, given | (settings or {}))

    def distill(self, teacher, settings):
        return self._run(defaults.student_tree, "distill-tiny", {"teacher": teacher} | settings)

    def _run(self, tree, first, settings):
        given = words(QUICK | {"out": self.path()} | settings)
        return self.run(defaults.derive(tree(first, given)))

    def run(self, recipe):
        with self._without_ray_and_beam():
            return stages.run(ResolvedRun(recipe))

    def __call__(self, *arguments, status=0):
        """A command line, in this process. Gives its `stdout`, its `stderr` and its `status`."""
        from pipeline.cli.app import make_app

        out, err = [], []
        with (
            self._without_ray_and_beam(),
            mock.patch.object(process, "answer", out.append),
            mock.patch.object(display, "note", err.append),
            mock.patch.object(display, "show", err.append),
        ):
            found, message = process.outcome(lambda: make_app("0")(list(map(str, arguments))))
        stderr = "\n".join([*err, *filter(None, [message])])
        assert status in (found, None), stderr
        return SimpleNamespace(stdout="\n".join(out), stderr=stderr, status=found)

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    @contextmanager
    def serving_the_api(self):
        """The functions of `import lacuna` run their commands here. Yields what each has said."""
        said = []

        def communicate(words):
            done = self(*json.loads(words))
            said.append(done.stderr)
            return done.stdout, None

        child = mock.Mock(returncode=0, communicate=communicate)
        with mock.patch.object(lacuna, "subprocess") as patched:
            patched.Popen.return_value = nullcontext(child)
            yield said

    @contextmanager
    def _without_ray_and_beam(self):
        def supervise(course, cluster, _):
            pool = self._pool(cluster.workers, self.on_gpus)
            pool.call(run_loop, *course.begin(cluster.workers).args)
            for event in itertools.chain(*pool.events):
                course.receive(event)

        with (
            mock.patch.object(ray_workers, "supervise", supervise),
            mock.patch.object(ray_workers, "lanes", return_value=nullcontext([ray_workers.Lane()])),
            mock.patch.object(log, "kept_in", nullcontext),
            mock.patch.object(prepare, "_run_job", lambda job, _: job.run_here()),
        ):
            yield

    def eval(self, task, model, file, settings=None):
        """The scores and the predictions."""
        data, own = file_settings(task, str(file), words(settings or {}))
        scores = tasks.evaluate(str(model), data, own, str(to := self.path()), display)
        return scores, lines(to)


def lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def column(result, name):
    return [record.get(name) for record in read_metrics(f"{result['out']}/metrics.jsonl")]


WORDS = ["class", "object", "name", "value", "the", "function", "module", "type", "list", "is"]


def examples(task, count, seed=0):
    """Records of a task that a small model can learn."""
    rng, found = random.Random(seed), []
    for _ in range(count):
        text = rng.choices(WORDS[2:], k=rng.randint(3, 7))
        text[place := rng.randrange(1, len(text))] = key = rng.choice(WORDS[:2])
        passage, options = " ".join(text), [*rng.sample(WORDS[2:], rng.randint(1, 3)), key]
        rng.shuffle(options)
        answers = [{"text": key, "answer_start": len(" ".join(text[:place])) + 1}]
        tags = [f"B-{word.upper()}" if word == key else "O" for word in text]
        found.append(
            {
                "classify": {"text": passage, "label": key},
                "pair": {"premise": passage, "hypothesis": rng.choice(WORDS), "label": key},
                "multi": {"text": passage, "labels": sorted({*text} & {*WORDS[:3]})},
                "regression": {"text": passage, "label": 1.5 * (key == "class")},
                "tag": {"tokens": text, "tags": tags},
                "qa": {"context": passage, "question": "what", "answers": answers},
                "choice": {"article": passage, "question": "what", "options": options}
                | {"answer": "ABCD"[options.index(key)]},
            }.get(task, {"source": passage, "target": f"it is the {key} name"})
        )
    return found


def without_labels(records):
    labels = ("label", "labels", "tags", "answers", "answer", "target")
    return [{k: v for k, v in record.items() if k not in labels} for record in records]
