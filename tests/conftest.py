import gc
import json
import os
import uuid

import pytest
from hypothesis import settings

from data_prep.readers.sources import find_sources
from data_prep.settings import DataSettings, TokenizerSettings
from data_prep.tokenizer.train import train_draft
from pipeline.cli.inspection import write_sample

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.fsync = lambda _: None  # it takes milliseconds a file, and only guards against a loss of power


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from ever searching the libraries, which takes it seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that start Ray take turns in one process, while another runs the rest."""
    for item in items:
        if item.path.parent.name in ("end_to_end", "platforms"):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "sample.jsonl"
    write_sample(str(path))
    return path


@pytest.fixture(scope="session")
def texts(corpus):
    return [json.loads(line)["text"] for line in corpus.read_text().splitlines()]


@pytest.fixture(scope="session")
def pieces(corpus):
    """A SentencePiece model of 600 pieces."""
    data = DataSettings(input=str(corpus))
    settings = TokenizerSettings(vocab_size=600)
    return train_draft(find_sources(data, "out", print), data, settings).pieces


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.rigs.s3 import running_s3  # `scripts/gpu` has no S3 client

    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server):
    """The server, with a `url` of this test's own."""
    from tests.rigs.s3 import BUCKET

    s3_server.url = f"s3://{BUCKET}/{uuid.uuid4().hex}"
    yield s3_server
    s3_server.relay.mend()


@pytest.fixture(scope="session")
def pools():
    started = {}
    yield started
    for each in started.values():
        each.close()


@pytest.fixture(scope="module")
def pool(tmp_path_factory, pools):
    from tests.training.pool import Pool

    def get(workers, on_gpus=False):
        key = workers, on_gpus
        if key in pools and pools[key].broken:
            pools.pop(key).close()
        if key not in pools:
            pools[key] = Pool(workers, str(tmp_path_factory.mktemp("group") / "store"), on_gpus)
        return pools[key]

    yield get
    for key in [key for key, each in pools.items() if each.is_worn()]:
        pools.pop(key).close()


@pytest.fixture
def commands(tmp_path, pool, pieces):
    from tests.training.commands import Commands

    return Commands(tmp_path, pool, pieces)
