"""Turns a recipe into the plain settings that each stage takes."""
