"""Loads each step's batch from the shards."""
