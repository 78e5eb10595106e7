"""The layers that every family's model is built from."""
