"""Training, importing, storing and applying tokenizers."""
