"""Models, the training loop, checkpoints and export."""
