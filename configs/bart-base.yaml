# BART at 139M parameters (Lewis et al., 2020).
# The paper gives the noise, and the steps and batch of its large model; the rest is RoBERTa's.
# The paper keeps 8,000 rows a step. Here the last tenth has longer ones, to train every position.
data: {seq_len: 512, noised_copies: 4}
tokenizer: {vocab_size: 50265, algorithm: byte_bpe}
model: {family: bart, layers: 6, hidden: 768, heads: 12, max_positions: 1024}
objective: {infill: 0.3, span_mean: 3, permute: 1}
train:
  steps: 500000
  batch_size: 8000
  phases: [{from_step: 450001, seq_len: 1024, batch_size: 4000, dropout: 0}]
  lr: 4.0e-4
  warmup_steps: 24000
  decay: linear
  final_lr_share: 0
  checkpoint_every: 1000
  keep_checkpoints: 5
