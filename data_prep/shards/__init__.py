"""Turns clean tokens into WebDataset tars."""
