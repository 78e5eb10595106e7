# BART at 406M parameters.
extends: bart-base
model: {layers: 12, hidden: 1024, heads: 16}
