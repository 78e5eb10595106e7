# DistilBERT at 67M parameters, a student of a BERT of base size (Sanh et al., 2019).
# Every token is as likely to be masked, where the paper favours rare ones.
data: {seq_len: 512}
tokenizer: {vocab_size: 30522}
model: {family: distilbert, layers: 6, hidden: 768, heads: 12}
distill: {narrower: pruned}
train:
  steps: 10000
  batch_size: 2000
  lr: 5.0e-4
  warmup_steps: 500
  decay: linear
  final_lr_share: 0
  weight_decay: 0
  clip: 5
  checkpoint_every: 500
  keep_checkpoints: 5
