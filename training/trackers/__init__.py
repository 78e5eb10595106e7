"""Records the metrics of each step."""
