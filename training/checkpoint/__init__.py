"""Saves and restores sharded checkpoints."""
