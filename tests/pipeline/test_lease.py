import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from data_prep.errors import InputError, RunError
from data_prep.io import storage
from pipeline.run.lease import Lease
from tests.support import ROOT

TERM = 2


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return f"{tmp_path if request.param == 'local' else request.getfixturevalue('s3').url}/.lease"


def hold(folder):
    lease = Lease(folder, "the run", TERM)
    lease.acquire(print)
    lease.keep(print)
    return lease


def test_of_several_at_once_one_gets_it_until_it_lets_go(folder):
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(hold, folder) for _ in range(4)]
    [winner] = [each.result() for each in tries if not each.exception()]
    refusals = [each.exception() for each in tries if each.exception()]
    assert all(isinstance(e, InputError) and "live process" in str(e) for e in refusals)
    winner.release()
    assert storage.names(folder) == []
    hold(folder).release()


def test_one_that_is_not_renewed_runs_out_and_its_holder_learns_so(folder):
    frozen = Lease(folder, "the run", TERM)
    frozen.acquire(print)
    successor = hold(folder)
    with pytest.raises(RunError, match="took the run over"):
        frozen.check()
    losses = queue.Queue()
    frozen.keep(losses.put)
    assert isinstance(losses.get(timeout=60), RunError)
    frozen.release()
    assert storage.exists(successor.url)
    successor.release()


def test_a_process_that_died_here_is_not_waited_for(tmp_path):
    script = "import sys; from pipeline.run.lease import Lease;"
    script += "Lease(sys.argv[1], '').acquire(print)"
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True)
    Lease(str(tmp_path), "the run", term=1).acquire(pytest.fail)

    [file] = tmp_path.iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"machine": "another", "pid": 0}))
    notes = []
    Lease(str(tmp_path), "the run", term=1).acquire(notes.append)
    assert "Waiting" in notes[0]
