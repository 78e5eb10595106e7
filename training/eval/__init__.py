"""Scores a trained model."""
