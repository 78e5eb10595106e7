# A small BART that trains in minutes on a laptop.
data: {seq_len: 128, noised_copies: 4}
tokenizer: {vocab_size: 8000}
model: {family: bart, layers: 2, hidden: 128, heads: 4}
train: {steps: 300, batch_size: 32, lr: 1.0e-3, warmup_steps: 50}
