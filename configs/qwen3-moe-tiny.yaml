# A small mixture of experts that trains in minutes on a laptop.
# It is narrower than qwen3-tiny and has fewer pieces, so that its layers take most of the time.
extends: qwen3-tiny
tokenizer: {vocab_size: 3000}
model: {family: qwen3_moe, hidden: 64, heads: 2, ffn: 32, experts: 24, active_experts: 3}
