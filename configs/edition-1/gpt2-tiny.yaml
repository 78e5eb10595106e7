# A small GPT-2 that trains in minutes on a laptop.
data: {seq_len: 128, noised_copies: 1}
tokenizer: {vocab_size: 8000}
model: {family: gpt2, layers: 2, hidden: 128, heads: 4}
train: {steps: 300, batch_size: 32, lr: 3.0e-3, warmup_steps: 20}
