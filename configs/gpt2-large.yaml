# GPT-2 at 774M parameters.
extends: gpt2-small
model: {layers: 36, hidden: 1280, heads: 20}
train: {lr: 2.5e-4}
