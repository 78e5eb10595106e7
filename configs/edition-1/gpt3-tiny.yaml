# A small GPT-3, with banded attention, that trains in minutes on a laptop.
extends: gpt2-tiny
model: {family: gpt3, window: 32}
