"""A student from Python, and its predictions, on Ray's workers."""

import json
import sys

from pytest import approx

from tests.training.commands import examples, lines
from tests.training.without_deepspeed import one_pass

SCRIPT = """
import json, sys, lacuna
model, teacher, records = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
keys = {"teacher": teacher, "train.steps": 2, "data.seq_len": 32, "cluster.device": "cpu"}
texts = [record["text"] for record in records[10:]]
tuned = lacuna.finetune("classify", model, records[:10], None, keys, out="run", unlabelled=texts)
print(json.dumps(tuned.scores))
"""


def test_finetune_takes_lists_and_workers_label_alike(lacuna, here, tmp_path):
    records, model = examples("classify", 600), here.model("bert")
    file, still = here.file(records), {"train.steps": 1, "data.seq_len": 32}
    teacher = one_pass(here.finetune, "classify", model, file, still).result["out"]
    arguments = model, teacher, json.dumps(records[:30])
    done = lacuna(*arguments, program=(sys.executable, "-P", "-c", SCRIPT))
    assert json.loads(done.stdout)["examples"] == 1 and "20 texts for the teacher" in done.stderr

    here("predict", "run", file, "--to", "alone.jsonl")
    lacuna(
        "predict", "run", file, "--to", "spread.jsonl", "cluster.workers=2", "cluster.device=cpu"
    )
    alone, spread = (
        [each["probability"] for each in lines(tmp_path / f"{name}.jsonl")]
        for name in ("alone", "spread")
    )
    assert len(spread) == 600 and spread == approx(alone, abs=1e-5)
