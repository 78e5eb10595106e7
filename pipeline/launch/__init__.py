"""Starts work on Ray: training workers, and submitted jobs."""
