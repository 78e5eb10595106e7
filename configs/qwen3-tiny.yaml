# A small Qwen3 that trains in minutes on a laptop.
extends: llama-tiny
model: {family: qwen3, rope_base: 10000}
