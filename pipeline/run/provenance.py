"""`.lacuna.json`: what a run was made from. It also proves that the folder is a run."""

from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from data_prep.io import ownership, storage
from data_prep.io.run_paths import RunPaths

VERSION = 1
FILE = ownership.File(lambda url: ownership.is_json_with(url, "version", "recipe", "inputs"))


class Fingerprint(NamedTuple):
    """One input file, as it was when the run read it."""

    url: str
    size: int
    stamp: str
    """Its time of change, or its ETag."""
    sha256: str | None = None


@dataclass(frozen=True)
class Provenance:
    recipe: str
    """The text of `recipe.yaml` as Lacuna wrote it. The user may since have edited that file."""
    inputs: dict[str, list[Fingerprint]] = field(default_factory=dict)
    """The files that each recipe key named."""

    @classmethod
    def find(cls, run: RunPaths) -> "Provenance | None":
        """None for a new folder, and for a run that only earlier releases have worked on."""
        if not FILE.recognises(run.provenance):
            return None
        stored = storage.read_json(run.provenance)
        storage.check_version(run.provenance, stored, VERSION)
        inputs = {
            key: [Fingerprint(*file) for file in files] for key, files in stored["inputs"].items()
        }
        return cls(stored["recipe"], inputs)

    def save(self, run: RunPaths) -> None:
        FILE.write_json(run.provenance, {"version": VERSION, **asdict(self)})
