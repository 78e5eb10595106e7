"""Estimates of memory, arithmetic and traffic."""
