"""Work as steps of numbered items, which any runner can hand out.

Bulk data stays in storage. Each item leaves a marker with its result, so it may be run again,
progress can be watched from outside, and a restarted job skips it.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from data_prep import seeds
from data_prep.io import ownership, ranges, storage
from data_prep.streams import batched

_WORK = ".work"
_FORMAT = 4
"""That of the work files. Raise it when they change, so that unfinished work starts again."""
_RESULTS_AT_ONCE = 64


def has_work_files(folder: str) -> bool:
    """Whether a preparation was begun in a folder, and has not finished."""
    return any(re.fullmatch("[0-9a-f]{16}", key) for key in storage.names(f"{folder}/{_WORK}"))


@dataclass(frozen=True)
class WorkDir:
    """A folder for intermediate files, named by the cache key of the work that they are for."""

    folder: str

    @classmethod
    def begin(cls, kind: ownership.Folder, output: str, key: str) -> "WorkDir":
        """That of an output folder, from which all that another key has left is deleted."""
        folder = storage.join(output, _WORK, f"{seeds.derive(key, _FORMAT):016x}")
        if not storage.exists(folder):
            kind.begin(output)
        storage.remove_partials(output)
        return cls(folder)

    def __truediv__(self, name: str) -> str:
        return storage.join(self.folder, name)

    def once(self, name: str, work: Callable[[], Any]) -> None:
        """Do the work and store its result, unless that is stored already."""
        marker = self / f"done/{name}"
        if not storage.exists(marker):
            storage.write_json(marker, work())

    def forget(self, name: str) -> None:
        storage.remove(self / name)  # noqa: TID251 - this folder is named by a hash of our own

    def forget_files(self) -> None:
        """Delete all but the markers, by which progress is told."""
        list(ranges.each(self.forget, list(storage.sizes(self.folder)), self.folder))

    def result(self, name: str) -> Any:
        return storage.read_json(self / f"done/{name}")

    def results(self, step: str, items: Sequence[Any] = ()) -> Iterator[Any]:
        """Those of these items, or of all that were planned. Only a few are held at a time."""
        items = items or self.plan(step)["items"]
        for names in batched((f"{step}-{item}" for item in items), _RESULTS_AT_ONCE):
            yield from ranges.each(self.result, names, self.folder)

    @lru_cache(16)  # noqa: B019
    def plan(self, step: str) -> dict[str, Any]:
        return self.result(f"plan-{step}")

    def tally(self) -> tuple[Counter[str], list[str]]:
        """Each step's finished items, and the steps that have been planned."""
        names = [name.partition("-") for name in storage.names(self / "done")]
        return Counter(step for step, _, _ in names), [n for kind, _, n in names if kind == "plan"]


@dataclass(frozen=True)
class Step:
    """A stage of a job. It is planned once, and its items can be done in any order."""

    name: str
    title: str
    """Follows the count in the progress bar, as in "3/8 shards written"."""
    work_dir: WorkDir
    make_plan: Callable[[], dict[str, Any]]
    """Gives the `items` and what they share. It is called once all earlier steps are done."""
    work: Callable[[Any], Any]
    consumes: str | None = None
    """The name of a work file that is deleted once an item is done, with `{}` for the item."""

    def items(self) -> list[Any]:
        self.work_dir.once(f"plan-{self.name}", self.make_plan)
        return self.work_dir.plan(self.name)["items"]

    def do(self, item: Any) -> None:
        self.work_dir.once(f"{self.name}-{item}", lambda: self.work(item))
        if self.consumes:
            self.work_dir.forget(self.consumes.format(item))
