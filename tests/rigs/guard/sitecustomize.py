"""Loaded by every Python process of a test's command: refuses and records any outside call."""

import os
import sys

_HERE = ("127.", "::1", "::ffff:127.", "localhost", os.uname().nodename)
_HERE += tuple(os.environ.get("TEST_HOSTS", "").split())


def _guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host and not str(host).startswith(_HERE):
        with open(os.environ["OUTSIDE_CALLS"], "a") as file:
            print(event, host, sys.argv[0], file=file)
        raise OSError(f"the tests allow no call to {host}")


sys.addaudithook(_guard)
