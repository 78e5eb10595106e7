# XLNet at 117M parameters (Yang et al., 2019).
# A sequence here is two of the paper's segments of 512, so the batch is half of its 8,192.
# Rows are never reversed, as half of the paper's are.
data: {seq_len: 1024, noised_copies: 4}
tokenizer: {vocab_size: 32000}
model: {family: xlnet, layers: 12, hidden: 768, heads: 12}
objective: {segments: 2, memory: 384}
train:
  steps: 500000
  batch_size: 4096
  lr: 4.0e-4
  warmup_steps: 40000
  beta2: 0.999
  decay: linear
  final_lr_share: 0
  checkpoint_every: 1000
  keep_checkpoints: 5
