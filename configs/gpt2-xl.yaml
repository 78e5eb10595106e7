# GPT-2 at 1.6B parameters.
extends: gpt2-small
model: {layers: 48, hidden: 1600, heads: 25}
train: {lr: 2.0e-4}
