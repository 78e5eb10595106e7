"""The way to and from `transformers` folders."""
