"""A small corpus that every Python brings: its language reference."""

import json
from pydoc_data.topics import topics

from data_prep.errors import InputError
from data_prep.io import storage


def write_sample(url: str) -> None:
    # Topics overlap, and a repeated paragraph would be both trained on and held out.
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split())
        for name in sorted(topics)
        for paragraph in topics[name].split("\n\n")
    )
    prose = [text for text in paragraphs if len(text) > 40]
    content = "".join(
        json.dumps({"text": "\n".join(prose[start : start + 4])}) + "\n"
        for start in range(0, len(prose), 4)
    ).encode()
    if storage.exists(url) and (storage.kind(url) != "file" or storage.read(url) != content):
        raise InputError(f"{url} is there already. Choose another name.")
    storage.write(url, content)
