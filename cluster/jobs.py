"""A client for Ray's Jobs API."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cluster.errors import ClusterError, WrongTokenError

_TIMEOUTS_S = (10, 30)
"""How long to wait for a connection, and for an answer."""


@contextmanager
def client(address: str) -> Iterator[Any]:
    """Yield a `JobSubmissionClient` with time-outs, and turn its failures into `ClusterError`s."""
    if "RAY_AUTH_TOKEN" in os.environ or os.path.exists(os.path.expanduser("~/.ray/auth_token")):
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # they would overrule `address`
        os.environ.pop(name, None)
    import ray.exceptions
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(*arguments, **options, timeout=_TIMEOUTS_S)

    logging.disable(logging.INFO)
    try:
        yield Client(address)
    except ray.exceptions.AuthenticationError:
        raise WrongTokenError(address) from None
    except (OSError, ValueError, KeyError) as error:
        raise ClusterError(
            f"no Ray Jobs endpoint answers at {address} ({error!s:.150}). "
            "It is the dashboard's address, usually on port 8265."
        ) from None
    except RuntimeError as error:
        raise ClusterError(f"{address} answers: {error!s:.300}") from None
