"""From text to WebDataset shards."""
