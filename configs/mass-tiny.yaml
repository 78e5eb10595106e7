# A small MASS that trains in minutes on a laptop.
edition: 2
data: {seq_len: 64, noised_copies: 1}
tokenizer: {vocab_size: 8000}
model: {family: mass, layers: 2, hidden: 128, heads: 4, dropout: 0}
train:
  steps: 1000
  batch_size: 64
  optimizer: muon
  lr: 4.0e-3
  warmup_steps: 30
  decay: wsd
  decay_share: 0.8
  final_lr_share: 0.02
  checkpoint_every: 500
  eval_every: 500
