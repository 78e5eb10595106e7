"""Benchmarks of speed and memory. Each measures Lacuna and a peer in the same run."""
