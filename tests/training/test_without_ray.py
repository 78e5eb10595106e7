"""`scripts/gpu` installs only part of Lacuna's needs."""

import os
import subprocess
import sys

from tests.support import ROOT


def test_the_gpu_tests_and_the_benchmark_load_without_the_rest(tmp_path):
    for name in ("ray", "apache_beam", "s3fs", "webdataset", "typer", "matplotlib"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError")
    modules = "tests.conftest, tests.training.conftest, tests.training.commands, benchmarks.speed"
    code = f"import {modules}"
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
