"""Runs a function on Ray workers."""
