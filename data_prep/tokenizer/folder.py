"""A run's `tokenizer/` folder: the files that `AutoTokenizer` loads, and our own description."""

import json
import os
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece
from sentencepiece import sentencepiece_model_pb2 as pb
from tokenizers import AddedToken, Tokenizer, processors

from data_prep.errors import InputError
from data_prep.io import ownership, scratch, storage
from data_prep.io.run_paths import RunPaths
from data_prep.objectives.base import Objective, Vocabulary
from data_prep.tokenizer import convert, published
from data_prep.tokenizer.published import CONFIG, MARKERS, PIPELINE, USUAL

VERSION = 1
DESCRIPTION = "lacuna.json"
PIECES = "tokenizer.model"
SOURCE = "source_tokenizer.json"
"""The tokenizer of a translation model's own source encoder."""
_TEMPLATE = "chat_template"

FOLDER = ownership.Folder(
    "|".join(map(re.escape, (DESCRIPTION, PIECES, PIPELINE, CONFIG, SOURCE))),
    lambda url: ownership.is_json_with(storage.join(url, DESCRIPTION), "version", "vocabulary"),
    DESCRIPTION,
)


@dataclass
class Draft:
    """A tokenizer that is not yet fitted to an objective."""

    pipeline: Tokenizer
    roles: dict[str, str]
    """The special token for each role that it has: bos, eos, pad, unk, mask."""
    pieces: bytes | None = None
    """The SentencePiece model, if it is one."""
    other_roles: dict[str, str] = field(default_factory=dict)
    """Those that Lacuna does not use but keeps, by their keys in the config: `cls_token`, ..."""
    markers: list[str] = field(default_factory=list)
    """Its special tokens without a role, which are found in a text."""
    chat_template: str | None = None

    def plain(self) -> Tokenizer:
        """A copy that neither pads nor cuts."""
        pipeline = Tokenizer.from_str(self.pipeline.to_str())
        pipeline.no_padding()
        pipeline.no_truncation()
        return pipeline

    @property
    def start(self) -> str | None:
        """The start token that it puts before a decoder's text, as Llama's tokenizer does."""
        before, after = published.template_of(self.pipeline)
        is_for_encoders = "mask" in self.roles and after == [self.roles.get("eos")]
        return before[0] if before == [self.roles.get("bos")] and not is_for_encoders else None


class Fitted(NamedTuple):
    """A tokenizer with the special tokens and the template of one objective or task."""

    pipeline: Tokenizer
    roles: dict[str, str]
    vocabulary: Vocabulary


def from_pieces(pieces: bytes) -> Draft:
    model = pb.ModelProto.FromString(pieces)
    spec = model.trainer_spec
    ids = {"bos": spec.bos_id, "eos": spec.eos_id, "pad": spec.pad_id, "unk": spec.unk_id}
    roles = {role: model.pieces[index].piece for role, index in ids.items() if index >= 0}
    masks = [p.piece for p in model.pieces if p.piece in ("<mask>", "[MASK]")]
    if masks:
        roles["mask"] = masks[0]
    return Draft(convert.to_tokenizers(model), roles, pieces)


def from_path(path: str) -> Draft:
    """What `tokenizer.path` names: a SentencePiece model, a tokenizer folder or a hub name."""
    kind = storage.kind(path)
    if kind == "file":
        pieces = storage.read(path)
        try:
            sentencepiece.SentencePieceProcessor().load_from_serialized_proto(pieces)
        except RuntimeError:
            raise InputError(
                f"tokenizer.path: {path} is not a SentencePiece model. "
                "For another kind of tokenizer, name its folder."
            ) from None
        return from_pieces(pieces)
    if not kind:
        if path.endswith((".model", "/")) or path.startswith((".", "/", "~")) or "://" in path:
            raise InputError(f"tokenizer.path: {path} does not exist")
        return _from_transformers(path, path)
    names = storage.names(path)
    if PIECES in names and PIPELINE not in names and CONFIG not in names:
        return from_path(storage.join(path, PIECES))
    run = RunPaths.at(path)
    if storage.exists(run.recipe_file) and storage.exists(run.tokenizer):
        return from_path(run.show(run.tokenizer))
    with scratch.folder() as copy:
        for name in names:
            if name.endswith((".json", ".txt", ".model", ".jinja")):
                Path(copy, name).write_bytes(storage.read(storage.join(path, name)))
        draft = _from_transformers(copy, path)
    if PIECES in names:
        draft.pieces = load_pieces(path)
    return draft


def from_run(folder: str) -> Draft:
    """A run's own tokenizer, as it was before it was fitted to that run's objective."""
    pipeline, config = load_pipeline(folder), published.config_in(folder)
    markers, template = config.get(MARKERS, []), config.get(_TEMPLATE)
    if is_lossless(folder):
        draft = replace(from_pieces(load_pieces(folder)), markers=markers, chat_template=template)
        draft.pipeline.post_processor = pipeline.post_processor
        draft.pipeline.add_special_tokens([AddedToken(each, normalized=False) for each in markers])
        return draft
    roles = {role: config[f"{role}_token"] for role in USUAL if f"{role}_token" in config}
    if roles["bos"] == roles["eos"] and not Draft(pipeline, roles).start:  # as in a packed stream
        known = (token for token in (USUAL["bos"], "[CLS]") if token in pipeline.get_vocab())
        roles["bos"] = next(known, roles["bos"])
    pieces = load_pieces(folder) if storage.exists(storage.join(folder, PIECES)) else None
    return Draft(pipeline, roles, pieces, _other_roles(config), markers, template)


def _other_roles(config: dict[str, Any]) -> dict[str, str]:
    used = {f"{role}_token" for role in USUAL}
    return {key: config[key] for key in sorted(config.keys() - used) if key.endswith("_token")}


def _from_transformers(name: str, shown: str) -> Draft:
    import transformers

    try:
        loaded = published.load(transformers, name)
        pipeline = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    except Exception as error:  # transformers has no one type for a bad folder or name
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"tokenizer.path: no tokenizer loads from {shown}, as a folder or a hub name: {cause}"
        ) from None
    if pipeline.get_vocab_size() <= len(loaded.all_special_ids):
        raise InputError(f"tokenizer.path: {shown} holds no vocabulary")
    tokens = loaded.special_tokens_map
    roles = {"bos": tokens.get("cls_token"), "eos": tokens.get("sep_token")}
    roles |= {role: tokens[f"{role}_token"] for role in USUAL if f"{role}_token" in tokens}
    before, after = published.template_of(pipeline)
    if len(before) == 1 and not after:  # the config may name another start token, or none
        roles["bos"] = before[0]
    listed = list(map(str, loaded.extra_special_tokens))
    # What a run has read as text stays text, though it may have lost its role there.
    stored = vocabulary(name).special if os.path.isdir(name) and describe(name) else ()
    as_text = {pipeline.id_to_token(index) or "" for index in stored}.difference(listed)
    markers = published.markers_of(pipeline, listed, {*tokens.values(), *roles.values(), *as_text})
    template = loaded.chat_template
    return Draft(
        published.with_markers(pipeline, markers),
        {role: token for role, token in roles.items() if token},
        other_roles=_other_roles(tokens),
        markers=markers,
        chat_template=template.get("default") if isinstance(template, dict) else template,
    )


def fitted(draft: Draft, objective: Objective) -> Fitted:
    """The tokenizer with the special tokens that `objective` needs, appended if it lacks them."""
    pipeline = draft.plain()
    roles = {role: USUAL[role] for role in objective.needs} | draft.roles
    starts = objective.wraps or (objective.opens and draft.start)
    if not starts:
        roles["bos"] = roles["eos"]  # in a packed stream, a document starts after an end token
    for role, token in [*roles.items(), *(("tag", tag) for tag in objective.tags)]:
        is_mask = role == "mask" or token in objective.sentinels
        # A mask stands for a word with the space before it.
        pipeline.add_special_tokens([AddedToken(token, lstrip=is_mask, normalized=False)])
    before = ["bos"] if starts else []
    after = ["eos"] if objective.wraps or objective.closes else []
    as_bert = objective.pairs or (objective.wraps and roles["eos"] == "[SEP]")
    second = ["$B:1", "eos:1"] if as_bert else [*(after if before else []), "$B", *after]
    single, tokens = [*before, "$A", *after], {role: roles[role] for role in before + after}
    set_template(pipeline, " ".join(single), " ".join(single + second), tokens)
    return with_roles(pipeline, roles, objective.tags, draft.markers)


def set_template(pipeline: Tokenizer, single: str, pair: str, tokens: dict[str, str]) -> None:
    """`tokens` has the special token for each name in the two templates."""
    special = [
        {"id": name, "ids": [pipeline.token_to_id(token)], "tokens": [token]}
        for name, token in tokens.items()
    ]
    pipeline.post_processor = processors.TemplateProcessing(single, pair, special)


def with_roles(
    pipeline: Tokenizer, roles: dict[str, str], tags: list[str], markers: list[str]
) -> Fitted:
    published.keep_typed_as_text(pipeline)
    known = pipeline.get_vocab()
    not_text = {*published.special_tokens(pipeline), *(known[marker] for marker in markers)}
    vocabulary = Vocabulary(
        size=max(known.values()) + 1,
        special=tuple(sorted(not_text)),
        tags=tuple(known[tag] for tag in tags),
        **{role: known[token] for role, token in roles.items()},
    )
    return Fitted(pipeline, roles, vocabulary)


def save(draft: Draft, objective: Objective, folder: str, origin: str) -> None:
    """Store a tokenizer for pretraining. `origin` is the cache key of what it was made from."""
    write(draft, fitted(draft, objective), objective.pairs, folder, origin)


def store(
    draft: Draft, tokenizer: Fitted, segments: bool, folder: str, origin: str, **more: str
) -> None:
    """Store a task model's tokenizer, with `more` in its config.

    Such a model takes no prompts, so `transformers` is told to read typed special tokens as text.
    """
    write(draft, tokenizer, segments, folder, origin, **more, split_special_tokens=True)


def write(
    draft: Draft, tokenizer: Fitted, segments: bool, folder: str, origin: str, **more: Any
) -> None:
    inputs = ["input_ids", *(["token_type_ids"] if segments else []), "attention_mask"]
    config = {
        "model_input_names": inputs,
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": token for role, token in sorted(tokenizer.roles.items())},
        **draft.other_roles,
    }
    start = draft.roles.get("bos")
    if start and start not in config.values() and not published.OWN.fullmatch(start):
        config["start_token"] = start  # without any role, it would be loaded as a marker
    if draft.markers:
        config[MARKERS] = draft.markers
    description = {
        "version": VERSION,
        "origin": origin,
        "encoder": "sentencepiece" if _pieces_suffice(draft) else "tokenizers",
        "vocabulary": asdict(tokenizer.vocabulary),
    }
    FOLDER.begin(folder)
    if draft.pieces:
        storage.write(storage.join(folder, PIECES), draft.pieces)
    pipeline = tokenizer.pipeline.to_str()
    storage.write(storage.join(folder, PIPELINE), pipeline)
    storage.write_json(storage.join(folder, CONFIG), published.portable(config | more, pipeline))
    storage.write_json(storage.join(folder, DESCRIPTION), description)
    FOLDER.finish(folder)


def splits_alike(first: Draft, second: Draft) -> bool:
    """Whether two tokenizers give the same ids for any text without special tokens."""
    shared = set(first.markers).intersection(second.markers)  # a run's own may be flagged special

    def rules(draft: Draft) -> list[Any]:
        described = json.loads(draft.pipeline.to_str())
        added = (token for token in described["added_tokens"] if token["content"] not in shared)
        found_in_text = [token for token in added if not token["special"]]
        splits = published.without_cuts(described["pre_tokenizer"])
        return [found_in_text, described["normalizer"], splits, described["model"]]

    return rules(first) == rules(second)


def _pieces_suffice(draft: Draft) -> bool:
    """Whether SentencePiece, which is the faster encoder, gives the ids that the export gives."""
    added = draft.pipeline.get_added_tokens_decoder().values()
    if not draft.pieces or not all(token.special for token in added):
        return False
    model = pb.ModelProto.FromString(draft.pieces)
    size = len(model.pieces) + len(draft.markers)  # being special, those are found in no text
    return convert.converts_exactly(model) and size == draft.pipeline.get_vocab_size()


def describe(folder: str) -> dict[str, Any] | None:
    """The description of a finished tokenizer folder."""
    url = storage.join(folder, DESCRIPTION)
    return storage.read_json(url, newest=VERSION) if storage.exists(url) else None


def is_lossless(folder: str) -> bool:
    """Whether it is a SentencePiece model that training can use as it is."""
    return (describe(folder) or {}).get("encoder") == "sentencepiece"


def chat_template(folder: str) -> str | None:
    """That with which the conversations were written for which this tokenizer was used, if any."""
    url = storage.join(folder, CONFIG)
    return storage.read_json(url).get(_TEMPLATE) if storage.exists(url) else None


def set_chat_template(folder: str, template: str) -> None:
    url = storage.join(folder, CONFIG)
    storage.write_json(url, storage.read_json(url) | {_TEMPLATE: template})


def load_pieces(folder: str) -> bytes:
    return storage.read(storage.join(folder, PIECES))


def checksum(folder: str) -> str:
    return storage.sha256(storage.join(folder, PIPELINE))


def load_pipeline(folder: str) -> Tokenizer:
    return Tokenizer.from_str(storage.read(storage.join(folder, PIPELINE)).decode())


def vocabulary(folder: str) -> Vocabulary:
    description = describe(folder)
    if description is None:
        raise InputError(f"{folder} holds no finished tokenizer")
    return Vocabulary.from_json(description["vocabulary"])
