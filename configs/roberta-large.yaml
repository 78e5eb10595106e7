# RoBERTa at 355M parameters.
extends: roberta-base
model: {layers: 24, hidden: 1024, heads: 16}
train: {lr: 4.0e-4, warmup_steps: 30000}
