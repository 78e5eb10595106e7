# GPT-2 at 355M parameters.
extends: gpt2-small
model: {layers: 24, hidden: 1024, heads: 16}
train: {lr: 3.0e-4}
