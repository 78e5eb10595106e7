# GPT-1 at 117M parameters (Radford et al., 2018).
# Its tokenizer is SentencePiece's BPE, without the paper's lower-casing and spaCy's words.
data: {seq_len: 512, noised_copies: 1}
tokenizer: {vocab_size: 40478, algorithm: bpe}
model: {family: gpt1, layers: 12, hidden: 768, heads: 12, max_positions: 512}
train:
  steps: 1000000
  batch_size: 64
  lr: 2.5e-4
  warmup_steps: 2000
  final_lr_share: 0
  beta2: 0.999
  eps: 1.0e-8
  checkpoint_every: 1000
  keep_checkpoints: 5
