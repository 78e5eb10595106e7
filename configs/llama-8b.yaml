# Llama 3 at 8B parameters, for 15T tokens (Grattafiori et al., 2024).
# The paper gives this size's rate. The schedule and the last batch size are its largest model's.
# Unlike the paper, it keeps one batch size, and has no last stage of long rows.
data: {seq_len: 8192, noised_copies: 1, mask_documents: true}
tokenizer: {vocab_size: 128256, algorithm: byte_bpe}
model:
  family: llama
  layers: 32
  hidden: 4096
  heads: 32
  kv_heads: 8
  ffn: 14336
  tied: false
  rope_base: 500000
  max_positions: 8192
  dropout: 0
train:
  steps: 900000
  batch_size: 2048
  lr: 3.0e-4
  warmup_steps: 8000
  final_lr_share: 0.01
  beta2: 0.95
  eps: 1.0e-8
  weight_decay: 0.1
  zero: 3
  checkpoint_every: 1000
  keep_checkpoints: 5
