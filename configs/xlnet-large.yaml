# XLNet at 360M parameters.
extends: xlnet-base
model: {layers: 24, hidden: 1024, heads: 16}
