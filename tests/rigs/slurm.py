"""A real Slurm of two nodes, each in a network namespace that reaches only the other."""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.rigs.nodes import HOSTS, has_namespaces, inside, namespaces
from tests.support import ROOT

_NODES = "first", "second"


def is_available():
    programs = ("munged", "slurmctld", "slurmd", "sbatch", "ss")
    return os.geteuid() == 0 and all(map(shutil.which, programs)) and has_namespaces()


def _configuration(folder):
    settings = {
        "ClusterName": "lacuna",
        "SlurmctldHost": f"localhost({HOSTS[0]})",
        "SlurmUser": "root",
        # A requeued job waits for as long as a credential lasts.
        "AuthInfo": f"socket={folder}/munge,cred_expire=10",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "JobCompType": "jobcomp/filetxt",
        "JobCompLoc": folder / "ended",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "GresTypes": "gpu",
        "SelectType": "select/cons_tres",
        "SchedulerParameters": "sched_interval=2",
        "MailProg": shutil.which("true"),
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    lines += [f"NodeName={n} NodeAddr={host} CPUs=1" for n, host in zip(_NODES, HOSTS, strict=True)]
    return "\n".join([*lines, "PartitionName=main Nodes=ALL Default=YES\n"])


class Slurm:
    """The shell's commands run on the first node, and find `lacuna` and `ray` on their PATH."""

    def __init__(self, shell, stack):
        self._shell, self._stack = shell, stack
        pids = stack.enter_context(namespaces())
        # pytest's folder is too long for a socket's path.
        temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._folder = folder = Path(stack.enter_context(temporary))
        stack.callback(shell.kill_all)
        (folder / "slurm.conf").write_text(_configuration(folder))
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(128))
        self._write_programs(folder / "bin")
        (shell.folder / "home/ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        shell.prefix = inside(pids[0])
        shell.environment.pop("GLOO_SOCKET_IFNAME", None)
        shell.environment |= {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": f"{shell.environment['PYTHONPATH']}:{ROOT}",
            "PYTHONSAFEPATH": "1",
            "RAY_TMPDIR": str(folder),
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "TEST_HOSTS": " ".join([*HOSTS, "0.0.0.0"]),
        }
        files = {"key-file": "key", "socket": "munge", "pid-file": "pid", "seed-file": "seed"}
        options = (f"--{option}={folder / name}" for option, name in files.items())
        self._serve(pids[0], "munged", "--foreground", "--force", *options)
        shell.wait_for((folder / "munge").exists, seconds=20)
        self._serve(pids[0], "slurmctld", "-D")
        for name, pid in zip(_NODES, pids, strict=True):
            self._serve(pid, "slurmd", "-D", "-N", name)
        shell.wait_for(lambda: self("sinfo", "-ho", "%D %T") == "2 idle", seconds=60, pause=0.5)

    @staticmethod
    def _write_programs(folder):
        folder.mkdir()
        programs = {"lacuna": [str(ROOT / "lacuna.py")], "ray": ["-m", "ray.scripts.scripts"]}
        for name, words in programs.items():
            (folder / name).touch(0o755)
            line = shlex.join([sys.executable, *words])
            (folder / name).write_text(f'#!/usr/bin/env bash\nexec {line} "$@"\n')

    def _serve(self, pid, *command):
        with open(self._folder / "log", "a") as log:
            options = {"env": self._shell.environment, "stdout": log, "stderr": log}
            process = subprocess.Popen([*inside(pid), *command], cwd=self._folder, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def __call__(self, program, *arguments):
        return self._shell(*arguments, program=[program]).stdout.strip()

    def submit(self, *arguments):
        """Submit the shipped script for both nodes, and return the job's id."""
        options = ["--parsable", "--nodes=2", "--gpus-per-node=0", "--output=slurm.out"]
        return self("sbatch", *options, ROOT / "configs/launchers/slurm.sh", *arguments)

    def job(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))

    def recorded_states(self):
        """How each attempt has ended, in Slurm's accounts."""
        return re.findall(r"JobState=(\w+)", (self._folder / "ended").read_text())

    def output(self):
        files = self._shell.folder / "slurm.out", self._folder / "log"
        return "".join(file.read_text() for file in files if file.exists())


@contextmanager
def running_slurm(shell):
    with ExitStack() as stack:
        slurm = Slurm(shell, stack)
        try:
            yield slurm
        finally:
            print(slurm.output())  # pytest shows it if the test fails
