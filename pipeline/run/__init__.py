"""A run's folder: its paths, lease, log, events and resume overrides."""
