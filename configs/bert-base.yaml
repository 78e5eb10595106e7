# BERT at 110M parameters (Devlin et al., 2019).
# Its tokenizer is a cased SentencePiece model, where the paper's is WordPiece.
data: {seq_len: 128, noised_copies: 10}
tokenizer: {vocab_size: 30522}
model: {family: bert, layers: 12, hidden: 768, heads: 12}
train:
  steps: 1000000
  batch_size: 256
  phases: [{from_step: 900001, seq_len: 512}]
  lr: 1.0e-4
  warmup_steps: 10000
  beta2: 0.999
  decay: linear
  final_lr_share: 0
  checkpoint_every: 1000
  keep_checkpoints: 5
