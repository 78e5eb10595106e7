"""How workers are grouped, and how a group splits a model, its rows or its experts."""
