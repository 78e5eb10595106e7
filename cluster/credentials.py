"""Environment that travels with a call, since Ray logs and shows a runtime environment."""

import os

_KEY = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def borrow(lent: dict[str, str]) -> None:
    """This machine's own variables come first."""
    own_key = any(name in os.environ for name in _KEY)  # parts of two keys make none
    for name in lent.keys() - os.environ.keys() - set(_KEY if own_key else ()):
        os.environ[name] = lent[name]
