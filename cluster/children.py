"""The processes that this one has started, as opposed to those that it inherited."""

from contextlib import suppress

import psutil


class Children:
    """The children that this process starts from now on, with all that they start in turn.

    Earlier ones are not its own: a shell that ends in `exec` passes on its background jobs.
    """

    def __init__(self) -> None:
        self._earlier = set(psutil.Process().children())

    def find(self) -> list[psutil.Process]:
        found = []
        for child in set(psutil.Process().children()) - self._earlier:
            with suppress(psutil.Error):
                found += [child, *child.children(recursive=True)]
        return found


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
