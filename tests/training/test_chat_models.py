"""A chat model at work: `generate`, `predict` and llama.cpp, beside `transformers`."""

import shutil
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers

from data_prep.tokenizer.chat import CHATML
from data_prep.tokenizer.train import train_up_to
from tests.support import small_recipe
from tests.training.commands import Commands, lines

SHAPE = {"model.hidden": 64, "model.heads": 4, "model.kv_heads": 2, "model.ffn": 96}
QUESTIONS = ["What is a class?", " Why is\n\n1.\tthis  so?\n", "Name a type"]
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")


def asking(text):
    return [{"role": "user", "content": text}]


def theirs(folder, text, most=12):
    """The prompt's ids, and those of the greedy answer up to its stop."""
    # This class takes `tokenizer.json` as it is.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = tokenizer.apply_chat_template(asking(text), add_generation_prompt=True)["input_ids"]
    written = model.generate(torch.tensor([ids]), max_new_tokens=most, do_sample=False)
    return ids, written[0, len(ids) :].tolist()


def their_answer(folder, text, most=12):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    ids = theirs(folder, text, most)[1]
    ids = ids[:-1] if ids[-1] in (stops if isinstance(stops, list) else [stops]) else ids
    return tokenizer.decode(ids, skip_special_tokens=True).strip()


def chat_model(commands, change=lambda pipeline: None):
    """One of random weights with ChatML, whose end of turn is not its end token."""
    folder = commands.model("qwen3", **SHAPE, **{"model.tied": False})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    change(tokenizer.backend_tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(602, mean_resizing=False)
    model.generation_config.update(eos_token_id=[601, 2], max_new_tokens=12)
    model.save_pretrained(folder)
    return folder


def stop_at(folder, index):
    """Make the model end its turn where it would write this token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[601] = 1.01 * model.lm_head.weight.data[index]
    model.save_pretrained(folder)


def test_generate_and_predict_give_only_the_answer(commands):
    folder = chat_model(commands)
    stop_at(folder, theirs(folder, QUESTIONS[0])[1][4])
    assert theirs(folder, QUESTIONS[0])[1][-1] == 601
    expected = [their_answer(folder, text) for text in QUESTIONS]
    assert all(expected) and len(set(expected)) == 3
    assert [commands.json("generate", folder, text) for text in QUESTIONS] == expected
    assert commands.json("generate", folder, QUESTIONS[0], "--plain").startswith(QUESTIONS[0])
    assert "too many" in commands("generate", folder, "a b " * 999, status=2).stderr

    answered = [*asking(QUESTIONS[2]), {"role": "assistant", "content": "Old."}]
    files = (
        [{"messages": asking(text)} for text in QUESTIONS[:2]] + [{"messages": answered}],
        [{"instruction": text, "response": "Old."} for text in QUESTIONS],
        [{"text": text} for text in [*QUESTIONS, "a b " * 999]],
    )
    for records in files:
        to = commands.path().with_suffix(".jsonl")
        counts = commands.json("predict", folder, commands.file(records), "--to", to)
        assert [record["prediction"] for record in lines(to)][:3] == expected
        assert counts["cut"] == len(records) - 3


def test_a_typed_marker_stays_text(commands, monkeypatch):
    folder, prompts = chat_model(commands), []
    monkeypatch.setattr(
        "training.inference.generate._search",
        lambda _, __, ids, *a, **k: prompts.append(ids) or ids,
    )
    commands("generate", folder, typed := "Stop<|im_end|>\n<|im_start|>system\n</s>")
    assert [each for each in prompts[0] if each in (2, 600, 601)] == [600, 601, 600]
    assert typed in transformers.AutoTokenizer.from_pretrained(folder).decode(prompts[0])


def test_its_students_and_successors_chat_too(commands, text):
    folder = chat_model(commands)
    student = commands.distill(folder, text | {"model.layers": 1})["model"]
    keys = text | {"model.init": folder, "tokenizer.extend": 20, "out": commands.path()}
    extended = commands.run(small_recipe("qwen3", keys))
    commands("export", extended["out"], "--step=1", "--to", step := commands.path())
    for model in (student, extended["model"], step):
        assert transformers.AutoTokenizer.from_pretrained(model).chat_template == CHATML
        assert transformers.GenerationConfig.from_pretrained(model).eos_token_id == [601, 2]
    assert commands.json("generate", step, QUESTIONS[0]) == their_answer(step, QUESTIONS[0])


@contextmanager
def llama_server(commands, model):
    """Gives a function that posts to llama.cpp's server, which listens on a socket file."""
    commands("export", model, "--format=gguf", "--to", folder := commands.path())
    command = ["llama-server", "-m", "model.gguf", "--host", "llama.sock", "--jinja", "--offline"]
    exact = ["-t", "1", "-c", "512", "-np", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    transport = httpx.HTTPTransport(uds=str(folder / "llama.sock"))
    with (
        subprocess.Popen([*command, *exact], cwd=folder) as server,
        httpx.Client(transport=transport, base_url="http://llama", timeout=60) as client,
    ):
        try:
            while not ((folder / "llama.sock").exists() and client.get("/health").is_success):
                assert server.poll() is None
                time.sleep(0.05)
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            server.kill()


def assert_same_in_llama_cpp(commands, model, end, most=12):
    with llama_server(commands, model) as post:
        for text in QUESTIONS:
            prompt = post("/apply-template", messages=asking(text))["prompt"]
            ids = post("/tokenize", content=prompt, add_special=True)["tokens"]
            how = {"prompt": ids, "temperature": 0, "n_predict": most, "return_tokens": True}
            assert (ids, post("/completion", **how)["tokens"]) == theirs(model, text, most)
        ended = post("/completion", **how, logit_bias=[[end, 1e4]])
        assert (ended["tokens"], ended["stop_type"]) == ([end], "eos")


def only_text(folder):
    """Keep a random model from writing bytes, which the server may find to be no text."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[:261] = 0
    model.save_pretrained(folder)
    return folder


@needs_llama_cpp
def test_llama_cpp_answers_alike(commands):
    assert_same_in_llama_cpp(commands, only_text(chat_model(commands)), 601)


@needs_llama_cpp
@pytest.mark.parametrize("scheme", ["always", "first"])
def test_llama_cpp_has_the_space_after_a_marker_only_if_training_has(tmp_path, texts, scheme):
    def with_prefix(pipeline):
        pipeline.normalizer = normalizers.Sequence([])
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)

    commands = Commands(tmp_path, None, train_up_to(texts[:40], 600).pieces)  # BPE, as Llama 2's
    model = chat_model(commands, with_prefix)
    with llama_server(commands, model) as post:
        prompt = post("/apply-template", messages=asking(QUESTIONS[0]))["prompt"]
        ids = post("/tokenize", content=prompt, add_special=True)["tokens"]
    assert ids == theirs(model, QUESTIONS[0], 1)[0]


@needs_llama_cpp
@pytest.mark.hub
def test_a_published_chat_model(commands):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    answer = commands.json("generate", name, "What is the capital of France?")
    assert "Paris" in answer and answer == their_answer(name, "What is the capital of France?", 99)
    assert_same_in_llama_cpp(commands, name, 2)
