"""Drops pages by their address."""

import re

from pydantic import Field, field_validator

from data_prep.io import storage
from data_prep.rules.base import Rule, Verdict

_ADDRESS = re.compile(r"(?:[a-z][a-z\d+.-]*://)?(?:[^/?#]*@)?(?:\*?\.)?([^/?#:]*)(?::\d*)?([^#]*)")


class UrlBlocklist(Rule):
    """Drops the pages of listed domains and paths. A document without a URL is kept."""

    file: str = Field(min_length=1)
    """A line for each domain, which covers its subdomains, or for each URL, which covers the
    paths below it. A hosts file works too, and `#` starts a comment."""
    _blocked: set[str]

    _from_any_folder = field_validator("file")(staticmethod(storage.absolute))

    @property
    def needed_file(self) -> str:
        return self.file

    def load(self, content: str) -> None:
        lines = (re.sub(r"(^|\s)#.*", "", line).split() for line in content.splitlines())
        self._blocked = {"".join(_host_and_path(words[-1])) for words in lines if words}

    def judge(self, text: str, url: str | None) -> Verdict:
        host, path = _host_and_path(url or "")
        labels = host.split(".")
        domains = (".".join(labels[first:]) for first in range(len(labels)))
        paths = ["", *(path[: mark.start()] for mark in re.finditer("[/?]", path)), path]
        is_listed = host and any(d + p in self._blocked for d in domains for p in paths)
        return Verdict(text, "listed" if is_listed else None)


def _host_and_path(url: str) -> tuple[str, str]:
    parts = _ADDRESS.match(url.strip().lower())
    assert parts
    return parts[1].removeprefix("www.").rstrip("."), parts[2].rstrip("/")
