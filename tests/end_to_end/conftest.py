"""A start of Ray's workers takes seconds, so each test does in its own process what it can."""

import pytest

from tests.rigs.shell import Shell


@pytest.fixture
def lacuna(tmp_path, corpus):
    """Runs commands as processes, which must leave nothing running and call no other host."""
    shell = Shell(tmp_path, corpus)
    yield shell
    try:
        shell.wait_for(lambda: not shell.processes(), seconds=10)
    finally:
        shell.kill_all()
    shell.assert_no_outside_calls()


@pytest.fixture
def here(commands, pool, tmp_path, monkeypatch):
    """Runs commands in this process, without Ray and Beam, and in the same folder as `lacuna`."""
    pool(1)  # started in that folder, it would import the files that bear our packages' names
    monkeypatch.chdir(tmp_path)
    return commands
