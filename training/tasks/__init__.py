"""What the loop trains on: how rows become tensors, and tensors a loss."""
