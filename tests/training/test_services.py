"""Weights & Biases in its offline mode, and MLflow with a local store."""

import threading

import pytest
from pytest import approx

from tests.training.commands import column, examples
from training.trackers import guarded

KEYS = {"train.steps": 6, "train.batch_size": 4, "data.seq_len": 32}


@pytest.fixture
def stopped_and_resumed(commands):
    def train(tracker):
        model, file = commands.model("bert"), commands.file(examples("classify", 20))
        keys = KEYS | {"train.trackers": ["tensorboard", tracker], "out": commands.path()}
        commands.finetune("classify", model, file, keys | {"train.stop_at": 3})
        return commands.finetune("classify", model, file, keys)

    return train


def test_mlflow_gets_every_step_in_one_run(stopped_and_resumed, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    result = stopped_and_resumed("mlflow")
    import mlflow

    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("lacuna").experiment_id])
    losses = {m.step: m.value for m in client.get_metric_history(run.info.run_id, "loss")}
    assert losses == approx(dict(enumerate(column(result, "loss"), 1)))
    assert (run.info.status, run.data.params["train.steps"]) == ("FINISHED", "6")


def test_wandb_gets_every_step_in_one_run(stopped_and_resumed, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    result = stopped_and_resumed("wandb")
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    stored = b"".join(file.read_bytes() for file in files)
    assert all(repr(loss).encode()[:12] in stored for loss in column(result, "loss"))


def test_a_tracker_that_fails_stops_nothing(stopped_and_resumed, monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-store://x")
    assert stopped_and_resumed("mlflow")["step"] == 6
    assert "the tracker mlflow failed" in " ".join(capfd.readouterr().err.split())


def test_a_tracker_that_hangs_is_left_behind(monkeypatch):
    class Hanging:
        start = log = staticmethod(lambda _: released.wait())
        close = staticmethod(lambda: None)

    monkeypatch.setattr(guarded, "PATIENCE_S", 0.01)
    released, notes = threading.Event(), []
    tracker = guarded.Guarded("slow", Hanging(), notes.append)
    tracker.start(0)
    tracker.log({"step": 1})
    tracker.close()
    released.set()
    assert "no answer" in notes[0]
