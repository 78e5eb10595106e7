import pytest

from tests.rigs.shell import Shell


@pytest.fixture
def lacuna(tmp_path, corpus):
    shell = Shell(tmp_path, corpus)
    yield shell
    try:
        shell.wait_for(lambda: not shell.processes(), seconds=3)
    finally:
        shell.kill_all()
    calls = tmp_path / "outside-calls"
    assert not calls.exists(), calls.read_text()
