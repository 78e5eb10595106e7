"""GGUF files in the real llama.cpp, beside the `transformers` models that they were made from."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")
MARKED = "किसान ने विद्यालय में सुंदर छतरी ढूँढी। cafe\u0301s"
TEXT = f"A class isn't an  object:\n\n1.\n\tx = 1234 + f(y)  # naïve 日本語 🙂 </s> {MARKED} end"
SHAPE = {"model.hidden": 64, "model.heads": 4, "model.kv_heads": 2, "model.ffn": 96}


def llama(program, folder, *options, text=""):
    command = [f"llama-{program}", "-m", folder / "model.gguf", *options]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return done.stdout


def exported(commands, model, *options):
    commands("export", model, "--format=gguf", "--to", folder := commands.path(), *options)
    return folder


def assert_same_ids(folder, model):
    options = "--ids", "--stdin", "--no-escape", "--no-parse-special"
    found = llama("tokenize", folder, *options, text=TEXT)
    # This class takes `tokenizer.json` as it is.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    assert json.loads(found) == tokenizer(TEXT, split_special_tokens=True)["input_ids"]


def token_bytes(tokenizer, index):
    """Random weights also write bytes that are no text."""
    piece = tokenizer.convert_ids_to_tokens(index)
    if piece.startswith("<0x"):
        return bytes.fromhex(piece[3:5])
    return tokenizer.decode([index], skip_special_tokens=True).encode()


def assert_same_text(folder, model, prompt="A class definition is an object of the"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    inputs = tokenizer(prompt, return_tensors="pt")
    original = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ids = original.generate(**inputs, max_new_tokens=16, do_sample=False)[0]
    # llama-completion prints from a thread that it does not wait for, and can lose the last tokens.
    found = llama("simple", folder, "-n", "16", prompt)
    expected = b"".join(token_bytes(tokenizer, index) for index in ids.tolist())
    assert found.strip() == expected.strip()
    assert len(set(ids[-16:].tolist())) > 4


@needs_llama_cpp
@pytest.mark.parametrize("algorithm", ["unigram", "bpe", "byte_bpe"])
def test_each_of_our_tokenizers_gives_the_same_ids(commands, texts, algorithm):
    corpus = commands.file([{"text": f"{text}\n{n} {MARKED}"} for n, text in enumerate(texts)])
    keys = f"data.input={corpus}", "tokenizer.vocab_size=1000", f"tokenizer.algorithm={algorithm}"
    given = (
        *keys,
        "train.steps=1",
        "data.seq_len=32",
        "cluster.device=cpu",
        f"out={commands.path()}",
    )
    model = commands.json("run", "qwen3-tiny", *given)["model"]
    assert_same_ids(exported(commands, model), model)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"model.tied": False}),
        ("llama", {"model.rope_factor": 8, "model.rope_positions": 16}),
        ("qwen3", {"model.head_size": 32, "model.tied": False}),
        ("qwen3_moe", {"model.head_size": 16}),
        ("qwen2", {}),
        ("mistral", {"model.window": 64}),
    ],
)
def test_it_writes_the_same_text(commands, family, keys):
    model = commands.model(family, **SHAPE | keys)
    assert_same_text(exported(commands, model), model)


@needs_llama_cpp
@pytest.mark.hub
def test_a_published_model(commands):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = exported(commands, name)
    assert_same_ids(folder, name)
    assert_same_text(folder, name)


def test_every_named_chat_template_is_written(commands):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        model := commands.model("qwen3", **SHAPE)
    )
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(model)
    fields = gguf.GGUFReader(exported(commands, model) / "model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == "{{ messages }}"
    assert fields["tokenizer.chat_template.tool_use"].contents() == "{{ tools }}"


def test_eight_bits_hold_the_weights(commands):
    model = commands.model("qwen3", **SHAPE)
    reader = gguf.GGUFReader(exported(commands, model, "--int8") / "model.gguf")
    [tensor] = (each for each in reader.tensors if each.name == "blk.1.ffn_down.weight")
    expected = load_file(model / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    error = gguf.dequantize(tensor.data, tensor.tensor_type) - expected
    assert tensor.tensor_type.name == "Q8_0" and np.abs(error).max() < np.abs(expected).max() / 200
