# ModernBERT at 150M parameters, for 2T tokens (Warner et al., 2024).
# It takes AdamW and a linear decay, for the paper's StableAdamW and decay by the square root.
# Its rate falls throughout the phase of long rows, where the authors hold 3e-4 for most of it.
# It has no dropout, and its batch does not grow.
data: {seq_len: 1024, mask_documents: true}
tokenizer: {vocab_size: 50368, algorithm: byte_bpe}
model:
  family: modernbert
  layers: 22
  hidden: 768
  heads: 12
  ffn: 1152
  rope_base: 10000
  max_positions: 8192
  dropout: 0
objective: {mask: 0.3}
train:
  steps: 428000
  batch_size: 4608
  phases: [{from_step: 364001, seq_len: 8192, batch_size: 576, rope_base: 160000}]
  lr: 8.0e-4
  warmup_steps: 640
  decay: wsd
  decay_share: 0.15
  final_lr_share: 0
  checkpoint_every: 1000
  keep_checkpoints: 5
