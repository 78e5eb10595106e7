# A small ALBERT that trains in minutes on a laptop.
data: {seq_len: 128, noised_copies: 2}
tokenizer: {vocab_size: 8000}
model: {family: albert, layers: 2, hidden: 128, heads: 4, embedding: 64, dropout: 0}
train: {steps: 300, batch_size: 32, optimizer: lamb, lr: 1.0e-2, warmup_steps: 30}
