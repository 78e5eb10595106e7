"""Fused operations. Each is tested against the plain PyTorch that it replaces."""
