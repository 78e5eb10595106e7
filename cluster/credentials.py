"""Storage credentials, which travel inside calls because Ray logs a runtime environment."""

import os

_AWS_KEY = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def borrow(credentials: dict[str, str]) -> None:
    """Add the driver's variables to this process's environment. The node's own ones win."""
    has_own_key = any(name in os.environ for name in _AWS_KEY)
    for name, value in credentials.items():
        if not (has_own_key and name in _AWS_KEY):  # parts of two keys would make no valid one
            os.environ.setdefault(name, value)
