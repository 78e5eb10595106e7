"""What is decided before Ray starts: refusals, the workers' environment, and submitted commands."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
import typer

from cluster.settings import ClusterSettings
from data_prep.errors import InputError
from pipeline.cli.app import make_app
from pipeline.launch import capacity, portable, preload
from tests.support import ROOT, SMALL, words
from training.kernels import machine


@pytest.mark.parametrize(
    ("gpus", "keys", "message"),
    [
        (2, ["cluster.workers=3"], "cluster.workers=3 needs a GPU for each worker, and this mach"),
        (2, ["cluster.workers=4", "cluster.min_workers=3"], "cluster.min_workers=3 needs a GPU"),
        (2, ["cluster.cores=4000"], "cluster.cores=4000 is more than"),
        (2, ["train.precision=bf16"], "this GPU has no bf16"),
        (2, ["train.precision=fp8", "model.hidden=48"], "this GPU has no FP8"),
        (0, ["cluster.device=gpu"], "cluster.device=gpu, but this machine has none"),
        (0, ["train.precision=fp16"], "needs a GPU"),
        (0, ["train.precision=fp16", "cluster.device=cpu", "cluster.address=auto"], "needs a GPU"),
    ],
)
def test_what_the_gpus_cannot_do_is_refused_before_anything_is_written(
    commands, corpus, tmp_path, monkeypatch, gpus, keys, message
):
    monkeypatch.setattr(capacity, "_is_cpu_build", lambda: False)
    monkeypatch.setattr(capacity.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(machine, "has_bf16", lambda device: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    usual = words(SMALL | {"data.input": corpus, "out": tmp_path / "run", "cluster.device": "auto"})
    assert message in commands("run", "gpt2-tiny", *usual, *keys, status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only there does PyTorch use GNU OpenMP")
def test_a_command_s_threads_do_not_spin_for_long(monkeypatch):
    """OpenMP itself is asked, since it reads its settings only once, as it is loaded."""
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    with open("/proc/self/maps") as maps:
        library = next(line.split()[-1] for line in maps if "torch/lib/libgomp" in line)
    code = "import ctypes, sys; from pipeline import process;"
    code += "process.run_command(lambda: ctypes.CDLL(sys.argv[1]), False)"
    done = subprocess.run([sys.executable, "-c", code, library], cwd=ROOT, capture_output=True)
    assert b"GOMP_SPINCOUNT = '3000'" in done.stderr


@pytest.mark.parametrize("ending", ["fails", "leaves Ray"])
def test_a_command_kills_the_processes_that_it_started_and_no_inherited_one(ending, tmp_path):
    code = f"""
import subprocess, sys, types
from cluster import connection
from pipeline import process

def start(*_):
    print(subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL).pid, flush=True)

def command():
    if {ending == "fails"}:
        start()
        raise OSError("it fails")
    sys.modules["ray"] = types.SimpleNamespace(shutdown=lambda: None, is_initialized=bool)
    connection._join = start
    with connection.connected("head:1", 1, {str(tmp_path)!r}):
        pass

process.run_command(command, False)
"""
    script = 'sleep 60 >/dev/null & echo $!; exec "$@"'
    words = ["sh", "-c", script, "sh", sys.executable, "-c", code]
    output = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE).stdout
    inherited, started = map(int, output.split())

    def lives(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    for _ in range(500):
        if lives(started):
            time.sleep(0.01)
    assert lives(inherited) and not lives(started)
    os.kill(inherited, signal.SIGKILL)


def test_workers_get_that_setting_on_any_node_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    cluster = ClusterSettings(address="auto")
    assert capacity.worker_environment(cluster)["GOMP_SPINCOUNT"] == "3000"
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    environment = capacity.worker_environment(cluster)
    assert environment["OMP_WAIT_POLICY"] == "active" and "GOMP_SPINCOUNT" not in environment


def test_workers_on_cpus_see_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert capacity.worker_environment(ClusterSettings(device="cpu"))["CUDA_VISIBLE_DEVICES"] == ""
    assert "CUDA_VISIBLE_DEVICES" not in capacity.worker_environment(ClusterSettings())


def test_a_fork_server_that_cannot_start_fails_only_where_it_is_needed(monkeypatch, tmp_path):
    monkeypatch.setattr(preload.host, "cores", lambda: 2)
    monkeypatch.setattr(preload.scratch, "own", lambda: str(tmp_path / "absent"))
    preload.start_for(["run", "gpt2-tiny"])  # nothing would catch an error this early
    with pytest.raises(FileNotFoundError), preload.serving():
        pass


@pytest.mark.parametrize(
    ("line", "sent", "outputs"),
    [
        ("inspect tag a.txt -n 3", "inspect tag ./a.txt -n3", ""),
        ("inspect -n 3 --json tag a.txt", "inspect tag ./a.txt -n3 --json", ""),
        ("inspect tag -n3", "inspect ./tag -n3", ""),
        ("eval --json tag tag *.txt", "eval tag ./tag ./*.txt cluster.address=auto --json", ""),
        (
            "eval tag b/c a.txt --predictions p",
            "eval tag b/c ./a.txt cluster.address=auto --predictions=./p",
            "./p",
        ),
        ("generate --seed 3 tag a.txt", "generate ./tag a.txt --seed=3", ""),
        ("generate tag out=x", "generate ./tag out=x", ""),
        ("export tag --step 3 --to=new", "export ./tag --step=3 --to=./new", "./new"),
        ("doctor out=new", "doctor out=./new cluster.address=auto", "./new"),
        ("scale gpt2-tiny --workers 1,2 out=new", "scale @recipe --workers=1,2", "./new"),
        ("prepare gpt2-tiny out=new -- --runner x", "prepare @recipe -- --runner x", "./new"),
    ],
)
def test_only_paths_become_absolute_in_a_submitted_command(
    tmp_path, monkeypatch, line, sent, outputs
):
    monkeypatch.chdir(tmp_path)
    for name in ("tag", "a.txt", "3"):
        (tmp_path / name).touch()
    command = portable.make(line.split(), [])
    assert command.words == [word.replace("./", f"{tmp_path}/") for word in sent.split()]
    assert command.outputs == [word.replace("./", f"{tmp_path}/") for word in outputs.split()]


def test_submit_knows_every_option_that_takes_no_value():
    commands = typer.main.get_command(make_app("0")).commands
    options = [option for name in commands.keys() - {"logs"} for option in commands[name].params]
    flags = {name for option in options if getattr(option, "is_flag", 0) for name in option.opts}
    assert flags | {"--help", "-h"} == set(portable._FLAGS)


@pytest.mark.parametrize(
    ("line", "message"),
    [("lacuna rnu x", "Did you mean run?"), ("stop x", "cannot be submitted"), ("run", "a recipe")],
)
def test_what_cannot_be_submitted(commands, line, message):
    assert message in commands("submit", "--", *line.split(), status=2).stderr


FORKS_AFTER_GRPC = """
import os, time
from pipeline import process

def command():
    import grpc

    channel = grpc.insecure_channel("unix:absent")
    if not os.fork():
        time.sleep(0.2)
        os._exit(len(os.listdir("/proc/self/task")))
    process.answer(str(os.waitstatus_to_exitcode(os.wait()[1])))

process.run_command(command, False)
"""


@pytest.mark.parametrize(
    ("own", "is_alone"), [({}, True), ({"GRPC_ENABLE_FORK_SUPPORT": "1"}, False)]
)
def test_grpc_starts_no_thread_in_a_process_that_a_command_forks(own, is_alone):
    command = [sys.executable, "-c", FORKS_AFTER_GRPC]
    threads = subprocess.check_output(command, cwd=ROOT, env=os.environ | own, timeout=60)
    assert (int(threads) == 1) == is_alone


def test_a_model_of_a_config_is_left_for_the_cluster_to_check(project):
    (project / "g.json").write_text("{}")
    command = portable.make(["run", "llama-tiny", "model.config=g.json", "model.heads=7"], [])
    assert f"config: {project}/g.json" in command.recipe


@pytest.mark.parametrize("stored", ["gone.py:Mine", "submitted_modules/gone.py:Mine"])
def test_a_run_with_shards_is_submitted_without_the_file_of_its_class(project, stored):
    file = project / "finished/recipe.yaml"
    file.write_text(file.read_text().replace("family: bert", f"family: {stored}"))
    again = ["run", "bert-tiny", "model.family=gone.py:Mine"]
    for line in (["run", "finished"], [*again, "out=finished"]):
        assert f"family: {stored}" in portable.make(line, []).recipe
    with pytest.raises(InputError, match="is not a file"):
        portable.make([*again, "out=new"], [])
