"""Real launchers and stores. These tests take minutes, and run only with `-m platform`."""

from tests.end_to_end.conftest import here, lacuna

__all__ = ["here", "lacuna"]
