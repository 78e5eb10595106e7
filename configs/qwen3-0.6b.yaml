# Qwen3 at 0.6B parameters (Yang et al., 2025), for 1T tokens.
# The paper gives the shape and the first stage's length, but no rate or batch size.
# It trains in three stages on 36T tokens, and this recipe in one.
extends: llama-135m
data: {seq_len: 4096}
tokenizer: {vocab_size: 151936}
model:
  family: qwen3
  layers: 28
  hidden: 1024
  heads: 16
  kv_heads: 8
  head_size: 128
  ffn: 3072
  max_positions: 32768
train: {steps: 480000, lr: 1.0e-3, weight_decay: 0.1}
