# DistilGPT2 at 82M parameters, a student of gpt2-small.
extends: distilbert
data: {seq_len: 1024, noised_copies: 1}
tokenizer: {vocab_size: 50257, algorithm: byte_bpe}
model: {family: gpt2, max_positions: 1024}
distill: {cosine: 1, temperature: 2, layers: spread}
train: {batch_size: 512, lr: 2.5e-4}
