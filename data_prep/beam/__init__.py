"""Runs a preparation job on Apache Beam."""
