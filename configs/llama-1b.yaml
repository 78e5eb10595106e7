# Llama 3.2's shape at 1.2B parameters, for 1T tokens.
# Meta pruned and distilled that model, so the schedule for training it anew is our own.
extends: llama-8b
model: {layers: 16, hidden: 2048, ffn: 8192, tied: true, rope_factor: 32, max_positions: 131072}
train:
  steps: 480000
  batch_size: 256
  lr: 4.0e-4
  warmup_steps: 2000
  zero: 2
