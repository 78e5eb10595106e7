"""What a document filter is."""

from abc import abstractmethod

from pydantic import BaseModel, ConfigDict


class Filter(BaseModel):
    """Judges one document at a time.

    Each field becomes a recipe key under `data` and a part of the cache keys, unless it is marked
    `exclude=True`. Its default must drop nothing, since stored recipes are filled in with it.
    """

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    @abstractmethod
    def reason(self, text: str) -> str | None:
        """The name under which the document is dropped and counted, or None to keep it."""
