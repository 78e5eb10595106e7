"""How `scripts/gpu` treats its parts. A stand-in for Python plays them."""

import os
import shutil
import subprocess

import psutil
import pytest

from tests.support import ROOT

PYTHON = """#!/usr/bin/env bash
case $* in
  *benchmarks.machine*) echo "$DEVICE" ;;
  *step_profile*) echo "the profile broke"; exit 1 ;;
  *pytest*) head -c 5M /dev/zero; echo; echo "== rehearsed: ${LACUNA_REHEARSE_GPU:-0} in 1.0s ==" ;;
  *speed*hangs*) sleep 600 & echo $! >>"$OUT/../children"; wait ;;
  *speed*) echo noise; echo "{\\"case\\": \\"${*:7}\\"}" ;;
esac
"""


@pytest.fixture
def kit(tmp_path):
    (tmp_path / "clone/wheels").mkdir(parents=True)
    shutil.copytree(ROOT / "scripts", tmp_path / "clone/scripts")
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)

    def run(*words, **variables):
        usual = {"PATH": os.environ["PATH"], "PYTHON": str(tmp_path / "python"), "DEVICE": "a GPU"}
        command = [tmp_path / "clone/scripts/gpu", *words]
        options = {"capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, cwd=tmp_path, env=usual | variables, **options)

    return run


def test_it_goes_on_after_a_failure_and_leaves_few_small_files(kit, tmp_path):
    done = kit("bert", "train.zero=3", "bart", OUT="my results")
    out = tmp_path / "my results"
    assert done.returncode == 1 and "the profile broke" in done.stdout
    summary = (out / "summary.txt").read_text()
    assert summary.count("FAILED") == 1 and summary.count("passed") == 3
    assert "rehearsed: 0" in summary
    assert (out / "speed.jsonl").read_text().splitlines() == [
        '{"case": "bert train.zero=3"}',
        '{"case": "bart train.zero=3"}',
    ]
    assert max(file.stat().st_size for file in out.iterdir()) == 4 << 20


def test_without_a_gpu_it_rehearses_and_names_a_folder_of_its_own(kit, tmp_path):
    done = kit(DEVICE="no GPU")
    [out] = (tmp_path / "clone/runs").iterdir()
    assert str(out) in done.stdout
    assert "rehearsal" in done.stdout and "rehearsed: 1" in done.stdout


@pytest.mark.parametrize(("device", "in_fp8"), [("H100", 2), ("A100 without FP8", 0)])
def test_only_a_gpu_that_has_fp8_is_timed_in_it(kit, tmp_path, device, in_fp8):
    kit(DEVICE=device, OUT="out")
    cases = (tmp_path / "out/speed.jsonl").read_text()
    assert (cases.count("\n"), cases.count("fp8")) == (2 + in_fp8, in_fp8)


def test_a_part_that_hangs_is_ended_with_its_children(kit, tmp_path):
    done = kit("hangs", OUT=str(tmp_path / "out"), LACUNA_GPU_SECONDS="4")
    assert done.returncode == 1 and "RAN OUT OF TIME OR WAS KILLED, see speed.log" in done.stdout
    for child in (tmp_path / "children").read_text().split():  # that which only compiles too
        with pytest.raises(psutil.NoSuchProcess):
            psutil.Process(int(child)).cmdline()


def test_it_replaces_no_file(kit, tmp_path):
    (tmp_path / "tests.log").write_text("mine")
    assert kit(OUT=".").returncode == 2
    assert (tmp_path / "tests.log").read_text() == "mine"
    assert not (tmp_path / "summary.txt").exists()
