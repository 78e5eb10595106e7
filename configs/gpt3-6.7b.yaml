# GPT-3 at 6.7B parameters, for 300B tokens (Brown et al., 2020).
# The paper gives no width for its bands; this is GPT-Neo's.
# The paper's batch ramps take 4B to 12B tokens by size. This recipe and gpt3-175b take those ends.
extends: gpt2-small
data: {seq_len: 2048}
model: {family: gpt3, layers: 32, hidden: 4096, heads: 32, max_positions: 2048, window: 256}
train:
  steps: 144951
  batch_size: 1024
  ramp_steps: 3800
  lr: 1.2e-4
  warmup_steps: 1145
  decay_until: 0.867
  zero: 3
  activation_checkpointing: true
