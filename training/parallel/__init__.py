"""How workers are grouped, and how tensor parallelism splits a model among a group."""
