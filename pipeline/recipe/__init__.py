"""Recipes: their YAML files, overrides and keys."""
