# BERT at 336M parameters.
extends: bert-base
model: {layers: 24, hidden: 1024, heads: 16}
