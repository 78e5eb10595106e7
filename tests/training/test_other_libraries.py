"""The manual's lines for TRL, PEFT and sentence-transformers, run on small exports."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from tests.support import ROOT
from tests.training.commands import WORDS

pytestmark = pytest.mark.tuning
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}


def said(role, content):
    return [{"role": role, "content": content}]


def weights(folder):
    model = transformers.AutoModel.from_pretrained(folder)
    return torch.cat([w.flatten() for name, w in model.named_parameters() if "pooler" not in name])


def test_the_lines_train_and_lacuna_takes_what_they_save(commands, tmp_path):
    page = (ROOT / "docs/shipping.md").read_text().partition("## Going on in other libraries")[2]
    examples = re.findall(r"```python\n(.*?)```", page, re.S)
    assert len(examples) == 3
    asked = [(said("user", f"Is it {word}?"), said("assistant", f"A {word}.")) for word in WORDS]
    no = said("assistant", "No.")
    files = {
        "preferences": [{"prompt": q, "chosen": answer, "rejected": no} for q, answer in asked],
        "chats": [{"messages": question + answer} for question, answer in asked],
        "pairs": [{"anchor": f"the {word}", "positive": f"a {word}"} for word in WORDS],
    }
    for name, records in files.items():
        commands.file(records).rename(tmp_path / f"{name}.jsonl")
    base = commands.model("qwen3", rough=False, **{"model.hidden": 32, "model.heads": 2})
    keys = {"train.steps": 1, "out": tmp_path / "runs/chat"}
    chat = commands.finetune("chat", base, tmp_path / "chats.jsonl", keys)["model"]
    encoder = shutil.copytree(commands.model("roberta"), tmp_path / "runs/mine/model")

    program = "".join(f"exec({example!r}, {{}})\n" for example in examples)
    environment = os.environ | OFFLINE | {"HF_HOME": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)

    for name, start in {"preferred": chat, "adapted": chat, "embedder": encoder}.items():
        assert 0 < (weights(tmp_path / name) - weights(start)).abs().max() < 0.01
    for name in ("preferred", "adapted"):
        assert "Is it" not in commands.json("generate", tmp_path / name, "Is it a class?")
        commands("export", tmp_path / name, "--format=gguf", "--to", commands.path())
    texts, to = commands.file([{"text": "a class"}]), tmp_path / "vectors.npy"
    commands("embed", tmp_path / "embedder", texts, "--to", to)
    assert np.load(to).shape == (1, 30)
