"""The stages of a run: prepare, train, export and evaluate."""
