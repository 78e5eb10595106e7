# T5 at 223M parameters, as the baseline of Raffel et al. (2020).
# The sentinels bring the vocabulary to the published 32,128. The paper's optimizer is Adafactor.
# This recipe takes AdamW, and a cosine decay for the paper's inverse square root.
data: {seq_len: 512, noised_copies: 1}
tokenizer: {vocab_size: 32028}
model: {family: t5, layers: 12, hidden: 768, heads: 12}
train:
  steps: 524288
  batch_size: 128
  lr: 5.0e-4
  warmup_steps: 10000
  weight_decay: 0
  checkpoint_every: 1000
  keep_checkpoints: 5
