"""Turns the user's files into clean tokens."""
