# MASS with 6 + 6 layers of 768 (Song et al., 2019).
data: {seq_len: 256, noised_copies: 4}
tokenizer: {vocab_size: 32000, algorithm: bpe}
model: {family: mass, layers: 6, hidden: 768, heads: 12}
objective: {span: 0.5}
train:
  steps: 500000
  batch_size: 1024
  lr: 1.0e-4
  warmup_steps: 4000
  decay: linear
  final_lr_share: 0
  checkpoint_every: 1000
  keep_checkpoints: 5
  eval_every: 1000
