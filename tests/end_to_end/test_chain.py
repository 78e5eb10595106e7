"""From text to a fine-tuned student, on real Beam, Ray and DeepSpeed."""

import json

import transformers

from tests.support import tree_bytes
from tests.training.commands import examples, lines


def test_pretrain_distil_and_fine_tune(lacuna, tmp_path):
    records = examples("classify", 101)
    rows = ["sentence,label", *(f"{record['text']},{record['label']}" for record in records)]
    (tmp_path / "task.csv").write_text("\n".join(rows))
    command = ["run", "chain-tiny", *lacuna.small, "data.train=task.csv", "data.valid=task.csv"]
    command += [
        "edition=2",
        "train.steps=5",
        "stages.finetune.train.steps=100",
        "stages.finetune.train.lr=3e-3",
    ]
    stopped = lacuna(*command, "out=all", "stages.finetune.train.stop_at=9", "--json")
    assert "Agreement" in stopped.stderr and json.loads(stopped.stdout)["model"] is None

    (tmp_path / "all").rename(tmp_path / "moved")
    before = tree_bytes(tmp_path / "moved/distill")
    del before["recipe.yaml"]  # it names the new place
    more = ["stages.finetune.train.stop_at=null", "stages.finetune.cluster.workers=2"]
    result = lacuna.json("run", "moved", *more)
    assert tree_bytes(tmp_path / "moved/distill").items() >= before.items()
    assert [record["step"] for record in lacuna.metrics("moved/finetune")] == list(range(1, 101))
    assert result["scores"]["accuracy"] > 90
    assert result["stages"]["distill"]["comparison"]["agreement"] > 0
    assert "Scores" in (tmp_path / "moved/report.html").read_text()

    assert (
        lacuna.json("eval", "classify", "moved/finetune", "task.csv", "--predictions", "p")
        == result["scores"]
    )
    theirs = transformers.pipeline("text-classification", result["model"])
    assert type(theirs.model).__name__ == "DistilBertForSequenceClassification"
    labels = [found["label"] for found in theirs([record["text"] for record in records])]
    assert [found["prediction"] for found in lines(tmp_path / "p")] == labels

    assert "teacher is not set" in lacuna("distill", "distill-tiny", status=2).stderr
    wrong = ["model.init=moved/distill", "data.train=task.csv", "data.label_field=y"]
    assert "task.csv, line 2" in lacuna("finetune", "classify", *wrong, status=2).stderr
