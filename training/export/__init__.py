"""Writes models for other tools, and reads `transformers` models."""

from training.export import huggingface

FORMATS = {"transformers": huggingface.write}
"""Each export format's `write(model, folder)`."""
