"""Writes models for other tools, and reads `transformers` models."""
