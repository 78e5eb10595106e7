"""Disturbs every stage of a run, and checks that the same command still gives the same model."""

import argparse
import itertools
import os
import random
import resource
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from data_prep.io import storage
from pipeline.cli.inspection import write_sample
from pipeline.run.folder import RunFolder
from tests.rigs.s3 import BUCKET, running_s3
from tests.rigs.shell import Shell
from training.checkpoint import checkpoints
from training.trackers.metrics import read_metrics

RECIPE = """
    bart-tiny tokenizer.vocab_size=600 data.seq_len=32 data.noised_copies=30
    model.layers=1 model.dropout=0.1
    train.steps=240 train.batch_size=6 train.micro_batch_size=2 train.precision=fp32
    train.checkpoint_every=7 train.keep_checkpoints=2 train.eval_examples=8
    cluster.workers=2 cluster.cores=1 cluster.device=cpu cluster.max_failures=99
""".split()  # noqa: SIM905
KILLS = ("worker", "driver", "everything")
_COMPARED = ("step", "loss", "lr", "grad_norm", "batch", "tokens_seen", "valid_loss")
_MANIFEST = "shards/manifest.json"
_TITLES = {"prep": "sdk_worker_main", "training": "TrainingWorker", "saving": "TrainingWorker"}


class Fault(NamedTuple):
    phase: str
    """`prep`, `training`, `saving` or `export`."""
    kind: str
    """Who is killed, or `full disk`, `outage` or `long outage`."""
    holding: str = ""
    """On S3, a file of prep or export whose upload fails until the kill, so that it cannot miss."""


def outcome(out):
    """A finished run's metrics, and the checksums of its model's files."""
    run = RunFolder.at(out)
    metrics = [[record.get(key) for key in _COMPARED] for record in read_metrics(run.metrics)]
    assert [record[0] for record in metrics] == list(range(1, run.recipe().train.steps + 1))
    files = {name: storage.sha256(f"{run.model}/{name}") for name in storage.names(run.model)}
    return metrics, files


class Round:
    """One run from nothing to its model, through a list of faults."""

    def __init__(self, shell, keys, out, rng, relay=None):
        self._shell, self._out, self._rng, self._relay = shell, out, rng, relay
        self._command = ["run", *RECIPE, *keys, f"out={out}"]
        self._driver = None
        self.done = []

    def run(self, faults, before_step=180):
        """Cause the faults, those of training from random steps on, and return the `outcome`."""
        stepping = sum(fault.phase in ("training", "saving") for fault in faults)
        self._marks = sorted(self._rng.sample(range(2, before_step), stepping))
        for fault in faults:
            if not self._driver or self._driver.poll() is not None:
                self._driver = self._shell.start(*self._command)
            victims = self._hold(fault) if fault.holding else self._reach(fault.phase)
            if victims is not None:
                self._harm(fault, victims)
                self.done.append(fault)
                print(f"  {fault.kind} during {fault.phase}", flush=True)
            if fault.holding:
                self._relay.mend()
        if self._driver:
            self._end(0, -9, 1)
        self._shell(*self._command)
        return outcome(self._out)

    def _at(self, name):
        return storage.join(self._out, name)

    def _until(self, condition, pause=0.02):
        """Whether it came true before the command ended, which must then have gone well."""
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline, "the run hangs"
            if self._driver.poll() is not None:
                self._end(0)
                return False
            time.sleep(pause)
        return True

    def _end(self, *statuses):
        message = self._driver.communicate(timeout=300)[1]
        assert self._driver.returncode in statuses and "Traceback" not in message, message
        return message

    def _workers(self, phase):
        ours = set(psutil.Process(self._driver.pid).children(recursive=True))
        found = []
        for process in ours.intersection(self._shell.processes(_TITLES[phase])):
            with suppress(psutil.Error):
                if "-c" not in process.cmdline():  # Beam starts each worker through a shell
                    found.append(process)
        return sorted(found, key=lambda process: process.pid)

    def _hold(self, fault):
        """Wait until the run tries to upload the fault's file. Returns as `_reach` does."""
        folder = self._at("shards" if fault.phase == "prep" else "model").removeprefix("s3:/")
        self._relay.poison = f"PUT {folder}/{fault.holding}".encode()
        if not self._until(self._relay.met_poison.is_set):
            return None
        return self._workers("prep")

    def _reach(self, phase):
        """Wait for a random moment of a phase. Returns its workers, or None if it was missed."""
        shell, root, rng = self._shell, self._at("checkpoints"), self._rng
        workers = partial(self._workers, phase)
        if phase == "export":
            last_step = RunFolder.at(self._out).recipe().train.steps
            finished = self._until(lambda: checkpoints.is_complete(root, last_step))
            # An earlier attempt's files are removed first.
            stale = storage.names(self._at("model"))
            begun = finished and self._until(
                lambda: storage.names(self._at("model")) not in ([], stale), 0.0005
            )
            return [] if begun and not storage.exists(self._at("model/config.json")) else None

        if phase == "prep":
            done = len(storage.names(self._at("shards"))) + rng.randrange(4)
            if not self._until(lambda: workers() or storage.exists(self._at(_MANIFEST))):
                return None
            found = workers()
            late = time.monotonic() + rng.uniform(0, 6)
            self._until(
                lambda: time.monotonic() > late or len(storage.names(self._at("shards"))) > done
            )
            return None if storage.exists(self._at(_MANIFEST)) else found

        mark = self._marks.pop(0)
        seen = [len(shell.metrics(self._out))]

        def steps_on():
            seen.append(len(shell.metrics(self._out)))
            return seen[-1] > max(seen[-2], mark)

        def saves():
            steps = checkpoints.steps_in(root)
            return steps and not checkpoints.is_complete(root, steps[-1])

        if not self._until(steps_on, 0.1):
            return None
        found = workers()
        time.sleep(rng.uniform(0, 0.3))
        return (found or None) if phase == "training" or self._until(saves, 0.001) else None

    def _harm(self, fault, workers):
        if fault.kind == "worker":
            self._rng.choice(workers).kill()
            if fault.phase == "prep":
                manifest = self._at(_MANIFEST)
                self._shell.wait_for(
                    lambda: self._driver.poll() is not None or storage.exists(manifest)
                )
            else:  # it must be replaced; its last steps may still be on their way
                self._until(lambda: not any(map(psutil.Process.is_running, workers)))
                time.sleep(1)
        elif fault.kind in KILLS:
            self._driver.kill()
            if fault.kind == "everything":
                self._shell.kill_all()
            self._driver.wait()
        elif fault.kind == "full disk":
            with _full(self._out, workers):
                assert "Make room" in self._end(1)
        else:
            self._relay.cut()
            if fault.kind == "outage":
                time.sleep(3)
            else:
                assert "storage" in self._end(1)
            self._relay.mend()


@contextmanager
def _full(out, workers):
    """Fill the run's own small file system. Without one, forbid the workers to write much."""
    disk = os.path.dirname(out)
    if not os.path.ismount(disk):
        for worker in workers:
            worker.rlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        yield
        return
    filler = f"{disk}/filler"
    with open(filler, "wb", buffering=0) as file, suppress(OSError):
        while file.write(bytes(1 << 20)):
            pass
    yield
    os.unlink(filler)


@contextmanager
def _small_disk(folder):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=400m", "drill", folder]
    mounted = subprocess.run(mount, capture_output=True).returncode == 0
    try:
        yield folder
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


def _faults(rng, others):
    prep = [Fault("prep", kind) for kind in rng.sample(KILLS, 3)]
    steps = [Fault(phase, kind) for phase in ("training", "saving") for kind in KILLS] + others
    export = [Fault("export", kind) for kind in rng.sample(KILLS[1:], 2)]
    return [*prep, *rng.sample(steps, len(steps)), *export]


def main():
    parser = argparse.ArgumentParser(prog="scripts/drill", description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=random.randrange(1000))
    arguments = parser.parse_args()
    print(f"Seed {arguments.seed}.", flush=True)
    rng, done = random.Random(arguments.seed), Counter()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        corpus = str(folder / "corpus.jsonl")
        write_sample(corpus)
        (folder / "s3").mkdir()
        relay = stack.enter_context(running_s3(folder / "s3")).relay
        disk = stack.enter_context(_small_disk(folder / "disk"))
        shell = Shell(folder, corpus)
        shell.environment["LACUNA_STORAGE_PATIENCE_S"] = "20"
        stack.callback(shell.kill_all)
        keys = [f"data.input={corpus}"]
        expected = Round(shell, keys, str(folder / "undisturbed"), rng).run([])
        kinds = [
            (str(disk), [Fault("training", "full disk")]),
            (f"s3://{BUCKET}", [Fault("saving", "outage"), Fault("training", "long outage")]),
        ]
        for number, (place, others) in enumerate(itertools.cycle(kinds), 1):
            print(f"Round {number}, in {place}:", flush=True)
            out = f"{place}/round-{number}"
            trial = Round(shell, keys, out, rng, relay)
            assert trial.run(_faults(rng, others)) == expected
            print("  The same metrics and model.", flush=True)
            storage.remove(out)
            done.update(trial.done)
            kills = sum(count for fault, count in done.items() if fault.kind in KILLS)
            if kills >= arguments.kills and all(done[f] for _, faults in kinds for f in faults):
                break
    print(f"Passed, with {kills} kills:")
    for fault, count in sorted(done.items()):
        print(f"  {count} × {fault.kind} during {fault.phase}")


if __name__ == "__main__":
    main()
