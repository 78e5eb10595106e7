# A small MASS that trains in minutes on a laptop.
data: {seq_len: 64, noised_copies: 1}
tokenizer: {vocab_size: 8000}
model: {family: mass, layers: 2, hidden: 128, heads: 4}
train: {steps: 300, batch_size: 64, lr: 1.0e-3, warmup_steps: 50}
