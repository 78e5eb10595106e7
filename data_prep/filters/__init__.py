"""Decides which documents are dropped."""
