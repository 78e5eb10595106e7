# MASS with 6 + 6 layers of 768 (Song et al., 2019), trained as the released base model was.
# It masks one span of half a row, where that model's code masks one in each block of 64 tokens.
# Its rate falls linearly, and its batch is a guess.
data: {seq_len: 512, noised_copies: 4}
tokenizer: {vocab_size: 32000, algorithm: bpe}
model: {family: mass, layers: 6, hidden: 768, heads: 12}
objective: {span: 0.5, packed: true, mixed_masks: true}
train:
  steps: 125000
  batch_size: 1024
  lr: 5.0e-4
  warmup_steps: 10000
  decay: linear
  final_lr_share: 0
  checkpoint_every: 1000
  keep_checkpoints: 5
