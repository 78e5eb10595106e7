"""How a published model is prompted, and whose it is. A model that continues it keeps both."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from data_prep.io import storage
from data_prep.tokenizer import folder as tokenizers

Usage = dict[str, Any]
"""Any of `chat_template`, `generation`, `start` (a token and its id) and `post_processor`; and
the fields of an `Origin` under `origin`, and of an `Embedder` under `embedder`."""

CARD, LICENSE = "README.md", "LICENSE"
_IN_CACHE = re.compile(r".*/models--([^/]+)/snapshots/[^/]+")
_FILE_NAME = re.compile(r"(\./)?\w[\w.-]*")
_STOPS = "eos_token_id"
_NOT_SETTINGS = ("transformers_version", "_from_model_config")


class Origin(NamedTuple):
    """The published model that a model stems from, and that one's licence."""

    base_model: str | None = None
    """A hub name, and never a path of the user's."""
    license: str | list[str] | None = None
    """This and the next two are spelt as the Hub's metadata spells them."""
    license_name: str | None = None
    license_link: str | None = None
    license_text: str | None = None
    """That of the file which the link names, if it lies beside the card."""


def read(hf: Any, folder: str) -> Usage:
    """Read it with `transformers`, from a folder or a hub name."""
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    usage = {"chat_template": tokenizer.chat_template, "generation": read_generation(hf, folder)}
    # A chat template may need a start token that the tokenizer does not add, and rows thus lack.
    if tokenizer.bos_token and tokenizer.bos_token != tokenizer.eos_token:
        usage["start"] = [tokenizer.bos_token, tokenizer.bos_token_id]
    if tokenizer("")["input_ids"]:
        usage["post_processor"] = json.loads(tokenizer.backend_tokenizer.to_str())["post_processor"]
    return {key: value for key, value in usage.items() if value}


def read_generation(hf: Any, folder: str) -> dict[str, Any]:
    find = hf.utils.cached_file
    file = find(folder, "generation_config.json", _raise_exceptions_for_missing_entries=False)
    settings = storage.read_json(file) if file else {}
    return {key: value for key, value in settings.items() if key not in _NOT_SETTINGS}


def with_chat(usage: Usage, template: str, stops: list[int]) -> Usage:
    """That of a model which has learnt conversations in this template, whose turns end so."""
    generation = usage.get("generation", {})
    stops = list(dict.fromkeys([*stops, *stops_of(generation)]))
    return {"chat_template": template} | usage | {"generation": generation | {_STOPS: stops}}


def stops_of(generation: dict[str, Any]) -> list[int]:
    """The ids that end a text, of which generation settings have none, one or a list."""
    stops = generation.get(_STOPS)
    return [stops] if isinstance(stops, int) else list(stops or ())


def write(usage: Usage, folder: str) -> None:
    """Change an exported tokenizer's files, and add the licence file to which the card links."""
    text = usage.get("origin", {}).get("license_text")
    if text and not storage.exists(storage.join(folder, LICENSE)):
        storage.write(storage.join(folder, LICENSE), text)
    config = {}
    if "chat_template" in usage:
        config["chat_template"] = listed(usage["chat_template"])
    if "start" in usage:
        config["bos_token"] = usage["start"][0]
    pipeline = {"post_processor": usage["post_processor"]} if "post_processor" in usage else {}
    if "chat_template" in usage:  # so that `skip_special_tokens` leaves them out of an answer
        stops = stops_of(usage.get("generation", {}))
        added = storage.read_json(storage.join(folder, tokenizers.PIPELINE))["added_tokens"]
        pipeline["added_tokens"] = [t | {"special": True} if t["id"] in stops else t for t in added]
    for name, keys in ((tokenizers.CONFIG, config), (tokenizers.PIPELINE, pipeline)):
        if keys:
            url = storage.join(folder, name)
            storage.write_json(url, storage.read_json(url) | keys)


def listed(templates: str | dict[str, str]) -> str | list[dict[str, str]]:
    """A chat template, or several named ones, in the form of a config and of GGUF's writer."""
    if isinstance(templates, str):
        return templates
    return [{"name": name, "template": template} for name, template in templates.items()]


def read_origin(hf: Any, folder: str) -> Origin:
    from huggingface_hub import metadata_load

    metadata = {}
    with suppress(OSError, ValueError, yaml.YAMLError):  # a model need have no sound card
        metadata = metadata_load(hf.utils.cached_file(folder, CARD)) or {}
    name = _hub_name(folder)
    link, text = _text(metadata.get("license_link")), None
    if link and _FILE_NAME.fullmatch(link):
        with suppress(OSError, ValueError):
            text = Path(hf.utils.cached_file(folder, link)).read_text("utf-8")
    if text:
        link = LICENSE
    elif name and link and "://" not in link:
        link = f"https://huggingface.co/{name}/blob/main/{link}"
    # Our own card names the published model. Any other names that model's parent.
    if not name and "lacuna" in _texts(metadata.get("tags")):
        name = _text(metadata.get("base_model"))
    licenses = _texts(metadata.get("license"))
    license = licenses if len(licenses) > 1 else next(iter(licenses), None)
    return Origin(name, license, _text(metadata.get("license_name")), link, text)


def _hub_name(folder: str) -> str | None:
    """A copy does not say which model it is, unless it lies in the Hub's cache."""
    if not os.path.isdir(folder):
        return folder
    cached = _IN_CACHE.fullmatch(os.path.realpath(folder))
    return cached[1].replace("--", "/") if cached else None


def _texts(value: object) -> list[str]:
    """The Hub takes one name or a list of them."""
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str)]


def _text(value: object) -> str | None:
    return next(iter(_texts(value)), None)
