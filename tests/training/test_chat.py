"""Tuning on conversations, beside each conversation alone in `transformers`."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from pytest import approx

from data_prep.errors import InputError
from data_prep.objectives.autoregressive import NextToken
from data_prep.objectives.base import IGNORED, Vocabulary
from data_prep.tokenizer.chat import END
from pipeline.report import page
from pipeline.resolve import defaults, request, task
from pipeline.resolve.architecture import with_shape
from pipeline.run.folder import RunFolder
from pipeline.stages import chain
from tests.support import words
from tests.training.commands import column, examples
from tests.training.test_foreign import CONFIGS
from training.kernels.vocabulary import Logits
from training.tasks.base import tensors
from training.tasks.chat import Conversations

LONG = {"model.max_positions": 192}
STILL = {"train.steps": 1, "train.lr": 0, "data.seq_len": 192}


def talks(count, seed=0):
    """Every third has two answers."""
    pairs = [
        [{"role": "user", "content": e["source"]}, {"role": "assistant", "content": e["target"]}]
        for e in examples("chat", count, seed)
    ]
    return [{"messages": pair + pairs[0] * (n % 3 == 2)} for n, pair in enumerate(pairs)]


@torch.no_grad()
def loss_of_each_alone(folder, records):
    """An answer's targets follow its prompt, as far as the next end of turn."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    losses = []
    for messages in (record["messages"] for record in records):
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        each = F.cross_entropy(
            model(torch.tensor([ids])).logits[0, :-1], torch.tensor(ids[1:]), reduction="none"
        )
        for turn in range(1, len(messages), 2):
            options = {"add_generation_prompt": True, "return_dict": False}
            start = len(tokenizer.apply_chat_template(messages[:turn], **options))
            losses += each[start - 1 : ids.index(tokenizer.convert_tokens_to_ids(END), start)]
    return float(torch.stack(losses).mean())


def foreign(commands, kind):
    folder = commands.model("llama")
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    config = transformers.AutoConfig.for_model(kind, vocab_size=size, **CONFIGS[kind])
    config.initializer_range, config.pad_token_id = 0.3, 1
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "gemma2", "mamba"])
def test_the_loss_is_that_of_each_conversation_alone(commands, kind):
    is_foreign = kind in CONFIGS
    model = foreign(commands, kind) if is_foreign else commands.model(kind, **LONG)
    file = commands.file(records := talks(9))
    result = commands.finetune("chat", model, file, STILL | {"train.batch_size": 18})
    expected = approx(loss_of_each_alone(result["model"], records), abs=1e-4)
    assert result["valid_loss"] == expected and result["scores"]["loss"] == expected
    assert column(result, "loss") == [expected]  # without the second term, that of the ends
    rows = RunFolder.at(result["out"]).manifest.splits["train"]["rows"]
    assert rows == (9 if kind == "mamba" else 2)  # whose state would reach the next one


def test_no_held_out_answer_is_learnt_from_a_longer_conversation(commands):
    def turns(*said):
        roles = ["user", "assistant"] * 3
        return [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]

    whole = [
        turns("Hi", "Hello", f"What is object {n}?", f"A{n}", "Why?", "So.") for n in range(40)
    ]
    file = commands.file([{"messages": each[:end]} for each in whole for end in (4, 6)])
    keys = {"model.init": commands.model("llama"), "data.train": file, "out": commands.path()}
    recipe = defaults.derive(defaults.task_tree("chat", words(keys)))
    splits = task.read(with_shape(recipe, RunFolder.at(recipe.out)))
    train, valid = ({e.label[3]["content"] for e in part} for part in (splits.train, splits.valid))
    assert (len(train), len(valid)) == (36, 4) and not train & valid


def test_a_chain_knows_that_a_stage_will_chat(commands, corpus):
    chats = str(commands.file(talks(9)))
    stages = {
        "base": {"extends": "qwen3-tiny", "data": {"input": str(corpus)}},
        "chat": {"task": {"name": "chat"}, "model": {"init": "@base"}, "data": {"train": chats}},
        "small": {"extends": "distill-tiny", "teacher": "@chat", "data": {"train": chats}},
    }
    (file := commands.path().with_suffix(".yaml")).write_text(json.dumps({"stages": stages}))
    with mock.patch.object(chain, "_run_in_child") as child, mock.patch.object(page, "write"):
        child.return_value = {"model": "made"}
        chain.run(request.stages(str(file), [f"out={commands.path()}"]))
    assert child.call_args.args[0]["task"] == {"name": "chat"}


def test_it_learns_to_answer_and_to_stop_and_teaches_that(commands):
    model, train = commands.model("llama", rough=False, **LONG), commands.file(talks(150))
    valid = commands.file(records := talks(8, seed=1))
    keys = {"data.valid": valid, "train.steps": 60, "train.batch_size": 2, "train.lr": 0.01}
    result = commands.finetune("chat", model, train, keys)
    assert commands.json("eval", "chat", result["out"], valid) == result["scores"]

    tokenizer = transformers.AutoTokenizer.from_pretrained(result["model"])
    asked = tokenizer.apply_chat_template(
        records[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    tuned = transformers.AutoModelForCausalLM.from_pretrained(result["model"])
    written = tuned.generate(**asked, max_new_tokens=30)[0, asked["input_ids"].shape[1] :]
    assert tokenizer.decode(written) in [f"it is the {k} name{END}" for k in ("class", "object")]
    assert tokenizer.eos_token == END

    for shown in commands.json("inspect", result["out"], "-n", 4):
        targets = tokenizer.decode([token for token in shown["target"] if token != IGNORED])
        assert targets.startswith("it is the ") and targets.endswith(f" name{END}")
    assert page.write([result["out"]], None)

    # The student's table lacks the teacher's two markers.
    keys |= {"teacher": result["out"], "train.steps": 12, "distill.hard": 0}
    student = commands.finetune("chat", model, train, keys)
    soft = column(student, "soft_loss")
    assert soft[-1] < 0.7 * soft[0]
    assert student["comparison"]["teacher"]["loss"] == approx(result["scores"]["loss"], abs=1e-4)
    keys = {"data.train": train, "train.steps": 1}
    new = commands.distill(result["out"], keys)
    live = commands.distill(result["out"], keys | {"distill.stored_logits": False})
    assert column(new, "soft_loss") == approx(column(live, "soft_loss"), rel=0.02)
    later = commands.distill(result["out"], keys | {"data.prepared": new["out"]})
    parts = list(Path(later["out"], "logits").glob("*.logits"))
    assert parts and all(part.stat().st_nlink == 2 for part in parts)


def test_any_split_and_stop_learns_the_same(commands):
    model = commands.model(
        "llama", **LONG, **{"model.heads": 2, "model.hidden": 32, "model.kv_heads": 2}
    )
    file = commands.file(talks(30))
    keys = {"train.steps": 4, "train.batch_size": 3}
    alone = commands.finetune("chat", model, file, keys)
    keys |= {"cluster.workers": 2, "train.zero": 3, "train.micro_batch_size": 1}
    keys |= {"out": commands.path()}
    first = keys | {"train.stop_at": 2, "cluster.tensor_parallel": 2}
    assert not commands.finetune("chat", model, file, first)["model"]
    shutil.rmtree(model)
    file.unlink()
    split = commands.finetune("chat", model, file, keys)
    assert column(split, "batch") == column(alone, "batch")
    for name in ("loss", "repeats_loss", "grad_norm"):
        assert column(split, name) == approx(column(alone, name), rel=1e-4, abs=1e-4)
    assert split["scores"] == approx(alone["scores"], rel=1e-3)


def test_unlikelihood_counts_each_wrong_repeat_of_the_same_answer_once():
    ids = [3, 4, 5, 5, 6, 7, 3, 8, 9, 8, 4, 4, 5, 8]
    is_target = [0, 1, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 1]
    row = {"original": np.array(ids), "is_target": np.array(is_target), "starts": np.array([0, 6])}
    task = Conversations(NextToken(), Vocabulary(10, (2,), 2, 2), 16, unlikelihood=1)
    arrays, counts, _ = task.collate([row], 2)
    logits = torch.randn(*arrays["ids"].shape, 10, generator=torch.Generator().manual_seed(0))
    model = mock.Mock(output=Logits.computed)
    model.decode.return_value, model.token_loss.return_value = logits, torch.zeros(())
    p = logits[0].softmax(1)
    wrong = torch.stack([p[4, 4], p[4, 5], p[4, 6], p[8, 9], p[12, 9], p[12, 4], p[12, 5]])
    assert counts == [11, 4]
    found = task.losses(model, tensors(arrays, torch.device("cpu")))[1]
    assert float(found) == approx(float(-(1 - wrong).log().sum()))


def test_inspect_shows_the_targets_and_counts_what_is_cut(commands):
    long = "the name " * 200
    pairs = [("Why?", "So."), ("Why?", long), (long, "So.")]
    file = commands.file([{"prompt": asked, "completion": answer} for asked, answer in pairs])
    assert commands.json("inspect", "chat", file)["rows"][0]["targets"] == ["So."]
    shown = commands.json("inspect", "chat", file, f"model.init={commands.model('llama', **LONG)}")
    assert (shown["examples"], shown["cut"], shown["left_out"]["no_target"]) == (2, 1, 1)
    whole, cut = (row["targets"] for row in shown["rows"])
    assert whole == [f"So.{END}"] and long.startswith(cut[0])


def test_what_cannot_chat_is_refused(commands):
    model, file = commands.model("llama"), commands.file(talks(4))
    for init, keys, cause in (
        (commands.model("bert"), {}, "has an encoder"),
        (model, {"teacher": model}, "has no chat template"),
        (model, {"data.seq_len": 8}, "no conversation has an answer within"),
    ):
        with pytest.raises(InputError, match=cause):
            commands.finetune("chat", init, file, keys)
    assert "has no chat template" in commands("eval", "chat", model, file, status=2).stderr


@pytest.mark.hub
def test_a_published_model_is_scored_as_in_transformers(commands):
    name, records = "HuggingFaceTB/SmolLM2-135M-Instruct", talks(3)
    scores = commands.json("eval", "chat", name, commands.file(records))
    assert scores["loss"] == approx(loss_of_each_alone(name, records), abs=1e-4)
