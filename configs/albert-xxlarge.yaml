# ALBERT at 223M parameters.
extends: albert-base
model: {hidden: 4096, heads: 64}
