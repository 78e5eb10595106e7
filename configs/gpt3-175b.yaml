# GPT-3 at 175B parameters, for 300B tokens.
extends: gpt3-6.7b
model: {layers: 96, hidden: 12288, heads: 96}
train: {steps: 99182, batch_size: 1536, ramp_steps: 7630, lr: 6.0e-5, warmup_steps: 1316, decay_until: 0.87}
