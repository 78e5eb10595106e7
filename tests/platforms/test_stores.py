"""Google Cloud Storage and Azure Blob Storage, through their real clients and emulators."""

import random
import uuid

import pytest

from data_prep.errors import InputError, RunError
from data_prep.io import ownership, retries, storage
from data_prep.readers.sources import find_files
from data_prep.settings import DataSettings
from tests.data_prep import test_storage as on_s3
from tests.rigs import drill
from tests.rigs.drill import Fault, Round
from tests.rigs.emulators import ACCOUNT, BUCKET, running_emulator

pytestmark = pytest.mark.platform
on_azure = pytest.mark.parametrize("emulator", ["az"], indirect=True)
ANY_FOLDER = ownership.Folder(".+", lambda _: True)


@pytest.fixture(scope="module", params=["gs", "az"])
def emulator(request, tmp_path_factory):
    with running_emulator(request.param, tmp_path_factory.mktemp("emulator")) as proxy:
        yield request.param, proxy


@pytest.fixture
def proxy(emulator):
    emulator[1].reset()
    return emulator[1]


@pytest.fixture
def folder(emulator, proxy):
    return f"{emulator[0]}://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def without_the_client_s_retries(folder, monkeypatch):
    fs = storage.resolve(folder)[0]
    if folder.startswith("az"):
        monkeypatch.setattr(fs.service_client._config.retry_policy, "total_retries", 0)
    else:
        monkeypatch.setattr(type(fs), "_request", type(fs)._request.__wrapped__)


def corpus_files(pattern, out="out"):
    return find_files(DataSettings(input=pattern), out, print)


def test_files_and_folders(folder):
    on_s3.test_files_and_folders(folder)


@pytest.mark.parametrize("end", [b"\r", b"\n", b"\r\n", b"\r\r"])
def test_a_file_keeps_a_last_byte_that_could_begin_a_line_break(folder, tmp_path, end):
    (tmp_path / "file").write_bytes(b"\r\n\xff" + end)
    storage.upload(str(tmp_path / "file"), f"{folder}/uploaded")
    storage.write(f"{folder}/written", b"\r\n\xff" + end)
    assert {storage.read(f"{folder}/{n}") for n in ("uploaded", "written")} == {b"\r\n\xff" + end}


def test_empty_and_large_files_and_ranges(folder):
    large = random.Random(0).randbytes(70 << 20)
    for name, content in {"empty": b"", "small": b"abc", "large": large}.items():
        storage.write(f"{folder}/{name}", content)
        assert b"".join(storage.chunks(f"{folder}/{name}")) == content
    assert storage.read(f"{folder}/empty") == b""
    assert storage.read(f"{folder}/small", 1, 999) == b"bc"
    assert storage.sizes(folder) == {"empty": 0, "small": 3, "large": len(large)}
    assert (storage.names(f"{folder}/none"), storage.walk(f"{folder}/none")) == ([], [])
    storage.remove(f"{folder}/none")


def test_a_lease_s_file_is_created_once(folder, proxy):
    for content in (b"first", b"second"):
        storage.create(f"{folder}/file", content)
    if folder.startswith("az"):
        assert storage.read(f"{folder}/file") == b"first"
    else:  # this emulator ignores the condition
        assert ["ifGenerationMatch=0" in path for _, path in proxy.requests] == [True, True]


@pytest.mark.usefixtures("without_the_client_s_retries")
@pytest.mark.parametrize("status", [429, 500, 502, 503])
def test_a_busy_server_is_asked_again_and_never_taken_for_empty(folder, proxy, status, monkeypatch):
    url = f"{folder}/file"
    for work, result in [
        (lambda: storage.write(url, "whole"), None),
        (lambda: storage.read(url), b"whole"),
        (lambda: storage.kind(url), "file"),
        (lambda: storage.names(folder), ["file"]),
        (lambda: storage.walk(folder), ["file"]),
    ]:
        proxy.refusals = [status] * 2
        assert work() == result and not proxy.refusals
    proxy.refusals = [status] * 9
    monkeypatch.setenv(retries.PATIENCE, "0")
    with pytest.raises(RunError, match="once it is back"):
        storage.exists(url)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_names_the_credentials(folder, proxy, status):
    proxy.refusals = [status] * 9
    with pytest.raises(InputError, match="Check the credentials"):
        storage.write(f"{folder}/file", "whole")


def test_a_mistyped_bucket_is_not_made(folder):
    wrong = folder.replace(BUCKET, "mistyped")
    with pytest.raises(FileNotFoundError):
        storage.create(f"{wrong}/file", b"whole")
    assert not storage.exists(f"{wrong}/file")


def test_an_input_that_changes_at_the_same_size_is_seen_to(folder):
    storage.write(f"{folder}/a.txt", "one text")
    stamps = {corpus_files(pattern)[0].stamp for pattern in (folder, f"{folder}/a.txt")}
    storage.write(f"{folder}/a.txt", "two text")
    assert len(stamps) == 1 and corpus_files(folder)[0].stamp not in stamps


def test_the_run_s_own_folder_is_no_corpus(folder):
    for name in ("a.txt", "run/metrics.jsonl", "run/shards/dropped.jsonl"):
        storage.write(f"{folder}/{name}", '{"text": "words"}')
    for pattern in (folder, f"{folder}/*"):
        [file] = corpus_files(pattern, out=f"{folder}/run")
        assert file.url.endswith("/a.txt")


@on_azure
def test_a_url_keeps_its_account(folder):
    named = folder.replace(f"az://{BUCKET}", f"abfss://{BUCKET}@{ACCOUNT}.dfs.core.windows.net")
    for name in ("a.txt", "run/metrics.jsonl"):
        storage.write(f"{folder}/{name}", '{"text": "words"}')
    for pattern, out in [(named, named), (f"{named}/*", named), (named, folder)]:
        assert [file.url for file in corpus_files(pattern, f"{out}/run")] == [f"{named}/a.txt"]


@on_azure
def test_a_move_keeps_its_source_until_the_copy_is_whole(folder, proxy, monkeypatch):
    storage.write(f"{folder}/from/file", "whole")
    proxy.copy_states = ["pending", "failed"]
    monkeypatch.setenv(retries.PATIENCE, "0")
    with pytest.raises(RunError, match="failed"):
        ANY_FOLDER.move(f"{folder}/from", f"{folder}/to")
    assert storage.walk(folder) == ["from/file"]
    proxy.copy_states = ["pending", "pending"]
    ANY_FOLDER.move(f"{folder}/from", f"{folder}/to")
    assert not proxy.copy_states and storage.walk(folder) == ["to/file"]


@on_azure
def test_the_folders_of_a_data_lake_account_go_with_their_files(folder):
    def make_folder(fs, path):
        """As such an account shows its folders."""
        import fsspec.asyn

        blob = fs.service_client.get_blob_client(*path.split("/", 1))
        fsspec.asyn.sync(fs.loop, blob.upload_blob, b"", metadata={"hdi_isfolder": "true"})

    for name in ("gone", "gone/deep", "kept"):
        storage.call(f"{folder}/{name}", make_folder)
        storage.write(f"{folder}/{name}/file", "whole")
    ANY_FOLDER.remove(f"{folder}/gone")
    storage.remove_empty_folders(f"{folder}/kept", [""])
    assert storage.names(folder) == ["kept"]


def test_a_run_is_killed_and_goes_on_to_the_same_model(folder, lacuna, here, tmp_path, corpus):
    storage.write(f"{folder}/text.jsonl", corpus.read_bytes())
    keys = [f"data.input={folder}", "data.max_documents=60", "data.noised_copies=4"]
    keys += ["train.steps=150", "model.hidden=32"]
    here("run", *drill.RECIPE, *keys, "out=undisturbed")
    faults = [Fault("training", "worker"), Fault("saving", "driver")]
    trial = Round(lacuna, keys, f"{folder}/run", random.Random(0))
    assert trial.run(faults, before_step=30) == drill.outcome(str(tmp_path / "undisturbed"))
    assert trial.done == faults
    lacuna.kill_all()  # Ray's idle agents take a minute to notice
    assert "finished already" in here("run", f"{folder}/run").stderr
    assert here.json("inspect", f"{folder}/run") == here.json("inspect", "undisturbed")
