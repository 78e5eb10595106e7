# A small GPT-1 that trains in minutes on a laptop.
extends: gpt2-tiny
model: {family: gpt1}
train: {lr: 4.0e-3, muon_scale: 0.2}
