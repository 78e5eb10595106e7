# Llama 3 at 70B parameters, for 15T tokens (Grattafiori et al., 2024).
extends: llama-8b
model: {layers: 80, hidden: 8192, heads: 64, ffn: 28672}
train: {lr: 1.5e-4, activation_checkpointing: true}
