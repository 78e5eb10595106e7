"""The transformer, and a description of it that needs no torch."""
