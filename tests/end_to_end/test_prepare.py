"""`lacuna prepare`, on Beam's embedded runner and on a Dask cluster."""

import gzip
import json
import sys
import tomllib

import pytest

from tests.rigs.relay import free_ports
from tests.support import ROOT, tree_bytes


@pytest.fixture
def command(lacuna, tmp_path, texts, pieces):
    """A file that is split, and one that is not, which holds copies and a bad record."""
    (tmp_path / "t.model").write_bytes(pieces)
    lines = [json.dumps({"text": f"{n}. {text}"}) + "\n" for n in range(45) for text in texts]
    (tmp_path / "large.jsonl").write_text("".join(lines))
    (tmp_path / "small.jsonl.gz").write_bytes(
        gzip.compress(f'{lines[0]}{{"text": "new"}}\n['.encode())
    )
    inputs = "data.input=[large.jsonl, small.jsonl.gz]"
    return ["prepare", "bert-tiny", inputs, "tokenizer.path=t.model", "data.noised_copies=1"]


def start_dask(lacuna, workers):
    [port] = free_ports(1)
    lacuna.environment["PYTHONPATH"] += f":{ROOT}"
    program, quiet = (
        [sys.executable, "-P", "-m"],
        ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"],
    )
    lacuna.environment["DASK_LOGGING__DISTRIBUTED"] = "error"
    scheduler = ["distributed.cli.dask_scheduler", f"--port={port}"]
    lacuna.start(*scheduler, *quiet, program=program)
    worker = [
        "distributed.cli.dask_worker",
        f"tcp://127.0.0.1:{port}",
        "--nthreads=1",
        "--no-nanny",
    ]
    started = [lacuna.start(*worker, *quiet, program=program) for _ in range(workers)]
    return ["--", "--runner=DaskRunner", f"--dask_client_address=127.0.0.1:{port}"], started


def test_shards_are_the_same_on_any_runner(lacuna, tmp_path, command):
    assert "small.jsonl.gz, line 3" in lacuna(*command, "out=a", status=2).stderr
    command += ["data.on_error=skip", "data.dedup=exact"]
    said = lacuna(*command, "out=a", "data.processes=3").stderr
    assert "1 bad record, 1 exact duplicate" in said
    assert "dropped: exact duplicate" in lacuna("inspect", "a").stdout

    options, workers = start_dask(lacuna, 2)
    try:
        driver = lacuna.start(*command, "out=b", *options)
        lacuna.wait_for(lambda: list(tmp_path.glob("b/shards/*.tar")), driver)
        workers[0].kill()
        said = driver.communicate(timeout=300)[1]
        assert driver.returncode == 0, said
    finally:
        lacuna.kill_all()
    for part in ("tokenizer", "tokens", "dropped", "shards"):
        assert tree_bytes(tmp_path / "a" / part) == tree_bytes(tmp_path / "b" / part) != {}


def test_it_needs_no_torch(lacuna, tmp_path):
    listed = (ROOT / "configs/launchers/data-prep-requirements.txt").read_text().splitlines()
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    absent = ("torch", "deepspeed", "ray", "webdataset", "jinja2", "matplotlib", "tensorboard")
    absent += ("rouge", "sacrebleu", "scikit", "scipy", "seqeval")
    assert [line for line in listed if line[0] != "#"] == [
        n for n in needs if not n.startswith(absent)
    ]

    for name in absent:
        (tmp_path / f"absent/{name}").mkdir(parents=True)
        (tmp_path / f"absent/{name}/__init__.py").write_text("raise ModuleNotFoundError")
    lacuna.environment["PYTHONPATH"] += f":{tmp_path / 'absent'}"
    assert lacuna.json("prepare", "bart-tiny", *lacuna.small, "out=a")["documents"] == 60
