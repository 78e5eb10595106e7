# A small mixture of experts that trains in minutes on a laptop.
extends: qwen3-tiny
model: {family: qwen3_moe, experts: 8, active_experts: 2, ffn: 176}
