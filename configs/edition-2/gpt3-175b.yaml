# GPT-3 at 175B parameters, for 300B tokens.
extends: gpt3-6.7b
model: {layers: 96, hidden: 12288, heads: 96}
train: {steps: 95000, batch_size: 1536, lr: 6.0e-5, warmup_steps: 120}
