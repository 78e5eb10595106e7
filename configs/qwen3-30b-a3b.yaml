# Qwen3 with 30B parameters, of which 3B are active for a token (Yang et al., 2025), for 15T tokens.
# The paper gives the shape and the first stage's length, but no rate or batch size.
# It trains in three stages on 36T tokens, and this recipe in one. It balances the experts over
# the global batch, and this recipe over each row.
extends: llama-8b
data: {seq_len: 4096}
tokenizer: {vocab_size: 151936}
model:
  family: qwen3_moe
  layers: 48
  hidden: 2048
  heads: 32
  kv_heads: 4
  head_size: 128
  ffn: 768
  experts: 128
  active_experts: 8
  rope_base: 1000000
  max_positions: 32768
train: {batch_size: 4096}
