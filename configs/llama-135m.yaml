# A Llama of SmolLM2's shape, at 135M parameters, for 2T tokens (Ben Allal et al., 2025).
# It has one phase, on the mix that you give it. Its first weights have a spread of 0.02, and less
# in the output projections, where SmolLM2's have 0.042.
data: {seq_len: 2048, noised_copies: 1}
tokenizer: {vocab_size: 49152, algorithm: byte_bpe}
model:
  family: llama
  layers: 30
  hidden: 576
  heads: 9
  kv_heads: 3
  ffn: 1536
  max_positions: 2048
  dropout: 0
train:
  steps: 2000000
  batch_size: 512
  lr: 3.0e-3
  warmup_steps: 2000
  decay: wsd
  final_lr_share: 0
  beta2: 0.95
  eps: 1.0e-8
  checkpoint_every: 1000
  keep_checkpoints: 5
