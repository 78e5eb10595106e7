# A small GPT-1 that trains in minutes on a laptop.
extends: gpt2-tiny
model: {family: gpt1}
train: {lr: 8.0e-3}
