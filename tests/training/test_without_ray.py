"""The GPU kit works with nothing but the packages that its two lists name."""

import gzip
import json
import subprocess
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

IN_THE_KIT = """
import json, sys
sys.modules.update(dict.fromkeys(json.loads(sys.argv[1])))  # importing these now fails
import benchmarks.speed, benchmarks.step_profile
import tests.conftest, tests.training.conftest, tests.training.test_gpu
from transformers import Trainer
sys.argv[1:] = sys.argv[2:]
benchmarks.step_profile.main()
"""


def listed(name):
    lines = (ROOT / "configs/launchers" / name).read_text().splitlines()
    found = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {canonicalize_name(each.name): each for each in found}


def dependencies(name):
    found = map(Requirement, metadata.requires(name) or [])
    needed = [each for each in found if not each.marker or each.marker.evaluate({"extra": ""})]
    return {canonicalize_name(each.name) for each in needed}


def in_the_kit():
    """The carried wheels, and the machine's packages with all that they depend on."""
    found, pending = set(), set(listed("gpu-machine-requirements.txt"))
    while pending:
        found |= pending
        pending = set().union(*map(dependencies, pending)) - found
    return found | set(listed("gpu-requirements.txt"))


def test_the_wheels_are_versions_that_lacuna_takes_and_lack_no_dependency():
    carried, present = listed("gpu-requirements.txt"), in_the_kit()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(Requirement, project["dependencies"]):
        if canonicalize_name(wanted.name) in carried:
            [pin] = carried[canonicalize_name(wanted.name)].specifier
            assert pin.version in wanted.specifier, wanted
    assert {name: dependencies(name) - present for name in carried} == {n: set() for n in carried}


def test_the_kit_loads_and_profiles_real_steps_without_any_other_package(tmp_path):
    present = in_the_kit() | {"lacuna-pretrain"}
    blocked = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not present & set(map(canonicalize_name, owners))
        and module not in {"tests", "benchmarks", *sys.stdlib_module_names}
    ]
    assert {"ray", "apache_beam", "s3fs", "webdataset", "seqeval", "cryptography"} <= set(blocked)
    small = ["model.layers=1", "model.hidden=32", "tokenizer.vocab_size=600", "data.seq_len=16"]
    command = [sys.executable, "-c", IN_THE_KIT, json.dumps(blocked), tmp_path, "gpt2", *small]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Optimizer.step" in (tmp_path / "profile.txt").read_text()
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    steps = {event["name"] for event in events if event["name"].startswith("ProfilerStep")}
    assert len(steps) == 3
