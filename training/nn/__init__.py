"""The parts of a transformer layer, as pure functions of their weights."""
