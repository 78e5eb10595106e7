"""What tuning on conversations takes from a model: its template, its stops and its first rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from data_prep.errors import InputError
from data_prep.settings import DataSettings
from data_prep.tasks.base import CHAT
from data_prep.tasks.chat import ChatEncoder, for_chat
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.chat import Chat
from data_prep.tokenizer.folder import Draft
from pipeline.recipe.schema import Recipe
from pipeline.resolve import conversations
from pipeline.run.folder import RunFolder
from training.export import usage
from training.export.importing import load_quietly
from training.export.locate import located
from training.model.architecture import Architecture
from training.model.foreign.architecture import ForeignArchitecture


def tokenizer_of(model: str) -> Draft:
    """That of its export, since a run that continues a model keeps the template only there."""
    return tokenizers.from_path(located(model))


def language_model(recipe: Recipe) -> Architecture:
    """The recipe's model. It gets no head, so a chat model is used as any language model is."""
    arch = recipe.imported
    assert arch
    if arch.encoder_layers or not arch.predicts_tokens:
        what = "has an encoder" if arch.encoder_layers else "is fine-tuned for another task"
        name = recipe.model.init or recipe.teacher
        raise InputError(f"{name} cannot chat: it {what}, and only a plain decoder can")
    if recipe.data.unlabelled:
        raise InputError("data.unlabelled does not work for chat. Give answers in data.train.")
    return replace(arch, head=None)


def encoder_of(model: str, data: DataSettings, packs: bool = True) -> ChatEncoder:
    draft = for_chat(tokenizer_of(model))
    return ChatEncoder(draft, data.seq_len, data.on_error != "stop", packs)


def encoder(recipe: Recipe, note: Callable[[str], None]) -> ChatEncoder:
    """The run's. A student takes its teacher's template."""
    name = str(recipe.tokenizer.path)
    if not tokenizer_of(name).chat_template:
        if recipe.teacher:
            raise InputError(f"teacher={name} has no chat template. Fine-tune it for chat first.")
        note(f"{name} has no chat template, so it gets ChatML.")
    packs = True
    for arch in (recipe.imported, recipe.imported_teacher):
        if packs and isinstance(arch, ForeignArchitecture):
            from training.model.foreign.probe import keeps_texts_apart  # it loads torch

            if not (packs := keeps_texts_apart(arch)):
                note(f"{arch.class_name} cannot keep texts apart, so each gets a row of its own.")
    return encoder_of(name, recipe.data, packs)


def first_rows(recipe: Recipe, run: RunFolder) -> dict[int, list[int]]:
    """For each marker that `model.init` has never seen, the ids whose mean it starts as.

    A row that was never trained, or a random one, would take long to win over the other tokens.
    """
    if recipe.task.name == CHAT:
        new = for_chat(tokenizer_of(str(recipe.tokenizer.path)))
    elif not recipe.task.name and conversations.are_in(recipe, run):
        new = conversations.with_markers(tokenizers.from_run(run.tokenizer), recipe, run)
    else:
        return {}
    old = tokenizer_of(str(recipe.model.init))
    if old.chat_template:
        return {}
    chat, roles = Chat(new), {old.pipeline.token_to_id(token) for token in old.roles.values()}
    line_end = old.pipeline.encode("a\n", add_special_tokens=False).ids[-1:]
    eos = [old.pipeline.get_vocab()[old.roles["eos"]]] if "eos" in old.roles else []
    return {n: line_end + eos * (n == chat.end) for n in chat.markers_of_turns if n not in roles}


def usage_of(recipe: Recipe) -> usage.Usage:
    """What the export keeps of the model's way of being used, with the tokens that stop it."""
    name = str(recipe.tokenizer.path)
    kept, old = load_quietly(name, usage.read), tokenizer_of(name)
    generation: dict[str, Any] = kept.get("generation", {})
    own = encoder_of(name, recipe.data)
    eos = old.pipeline.token_to_id(old.roles.get("eos", ""))
    stops = [*own.chat.stops, *([] if eos is None else [eos]), *usage.stops_of(generation)]
    pad = own.tokenizer.vocabulary.pad
    generation = {"pad_token_id": own.chat.end if pad is None else pad} | generation
    generation["eos_token_id"] = list(dict.fromkeys(stops))
    return kept | {"generation": generation}
