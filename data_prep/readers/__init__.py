"""Reads the documents of a file, whatever its format."""
