"""Runs Lacuna's commands as processes, and finds the processes that they start."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from data_prep.io import storage
from tests.support import ROOT, SMALL, words
from training.trackers.metrics import read_metrics


class Shell:
    """Runs commands as a user would, in a folder whose files bear our packages' names."""

    def __init__(self, folder, corpus):
        self.folder, self._mark = folder, uuid.uuid4().hex
        self.prefix = []
        self.small = words(SMALL | {"data.input": corpus, "data.max_documents": 60})
        for name in ("pipeline.py", "cluster.py", "training/__init__.py", "data_prep/__init__.py"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("raise SystemExit('the user’s own file was imported')")
        (folder / "home").mkdir()
        self.environment = os.environ | {
            "HOME": str(folder / "home"),
            "PYTHONPATH": str(Path(__file__).parent / "guard"),
            "OUTSIDE_CALLS": str(folder / "outside-calls"),
            "TEST_MARK": self._mark,
            "XDG_STATE_HOME": str(folder / "home/state"),
            "SPT_NOENV": "1",  # or Ray's process titles overwrite the mark
        }

    def start(self, *arguments, program=(sys.executable, ROOT / "lacuna.py")):
        return subprocess.Popen(
            [*self.prefix, *program, *arguments],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, process, status=0):
        """Wait for a started command, check its exit status, and return its output."""
        out, err = process.communicate(timeout=400)
        assert process.returncode == status, err
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def __call__(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    def metrics(self, run):
        return read_metrics(storage.join(self.url(run), "metrics.jsonl"))

    def url(self, run):
        return run if "://" in run else str(self.folder / run)

    def wait_for(self, condition, process=None, seconds=200, pause=0.1):
        deadline = time.monotonic() + seconds
        while not condition():
            assert process is None or process.poll() is None, process.communicate()
            assert time.monotonic() < deadline
            time.sleep(pause)

    def processes(self, title=""):
        """The live processes of these commands that have `title` in their command line."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("TEST_MARK") == self._mark
                if ours and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def workers(self):
        return self.processes("ray::TrainingWorker")

    def assert_no_outside_calls(self):
        calls = self.folder / "outside-calls"
        assert not calls.exists(), calls.read_text()

    def kill_all(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
