"""A student from Python, and its predictions on Ray's workers."""

from pytest import approx

import lacuna as api
from tests.training.commands import examples, lines
from tests.training.without_deepspeed import one_pass


def test_finetune_takes_lists_and_workers_label_alike(lacuna, here, tmp_path):
    records, model = examples("classify", 600), here.model("bert")
    file, still = here.file(records), {"train.steps": 1, "data.seq_len": 32}
    teacher = one_pass(here.finetune, "classify", model, file, still).result["out"]
    keys = {"teacher": teacher, "train.steps": 2, "data.seq_len": 32, "cluster.device": "cpu"}
    texts = [record["text"] for record in records[10:30]]
    with here.serving_the_api() as said:  # test_chain.py has the API's own process train on Ray
        tuned = api.finetune(
            "classify", model, records[:10], None, keys, out="run", unlabelled=texts
        )
    assert tuned.scores["examples"] == 1 and "20 texts for the teacher" in said[0]

    here("predict", "run", file, "--to", "alone.jsonl")
    workers = ["cluster.workers=2", "cluster.device=cpu"]
    done = lacuna("predict", "run", file, "--to", "spread.jsonl", *workers)
    assert "ray-project" not in done.stderr  # as in Ray's warnings
    alone, spread = (
        [each["probability"] for each in lines(tmp_path / f"{name}.jsonl")]
        for name in ("alone", "spread")
    )
    assert len(spread) == 600 and spread == approx(alone, abs=1e-5)
