"""The process group and the DeepSpeed engine."""
