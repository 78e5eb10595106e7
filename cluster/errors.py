"""Why a cluster refuses a job, and why a group of workers ends early."""


class ClusterError(Exception):
    """The cluster cannot give what the settings ask of it."""


class WrongTokenError(ClusterError):
    """The cluster did not accept this machine's token."""

    def __init__(self, address: str) -> None:
        super().__init__(
            f"the Ray cluster at {address} wants a token, and got none or a wrong one. "
            "Set RAY_AUTH_TOKEN to its own."
        )


class WorkerError(Exception):
    """A worker died or hung, without an exception of its own."""


class PreemptedError(WorkerError):
    """A worker's node was taken away, with notice."""


class NotPlacedError(WorkerError):
    """The workers could not start, because the resources that seemed free were not."""
