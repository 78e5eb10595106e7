"""The markers and the chat template that a run needs if its corpus has conversations."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from data_prep.corpus.conversations import NOT_TEXT, chat_in
from data_prep.errors import InputError
from data_prep.readers.sources import Source, named_files
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.chat import with_template
from data_prep.tokenizer.folder import Draft
from pipeline.recipe.phases import all_phases
from pipeline.recipe.schema import Recipe
from pipeline.run.folder import RunFolder
from training.checkpoint import imported
from training.export.locate import located


def are_among(sources: Iterable[Source]) -> bool:
    return any(source.has_conversations for source in sources)


def are_in_a_phase(recipe: Recipe, run: RunFolder) -> bool:
    """Also in one that is not reached, since the run may get more steps."""
    texts = {tuple(phase.data.paths): phase.data for phase in all_phases(recipe)}
    del texts[tuple(recipe.data.paths)]
    for data in texts.values():
        with suppress(InputError):  # it is named once the phase is reached
            if are_among(named_files(data, run.url, lambda _: None)):
                return True
    return False


def are_in(recipe: Recipe, prepared: RunFolder, run: RunFolder | None = None) -> bool:
    """In the corpus for which `prepared` has its tokenizer, or in one of the recipe's phases."""
    has_template = tokenizers.chat_template(prepared.tokenizer)
    return bool(has_template) or are_in_a_phase(recipe, run or prepared)


def check_objective(recipe: Recipe) -> None:
    if recipe.objective.loss != "causal_lm":
        raise InputError(NOT_TEXT)


def with_markers(draft: Draft, recipe: Recipe, run: RunFolder) -> Draft:
    """The tokenizer with its model's template, or else with ChatML and its two tokens."""
    check_objective(recipe)
    draft = replace(draft, chat_template=draft.chat_template or _own_template(recipe, run))
    marked, teacher = with_template(draft), recipe.imported_teacher
    if teacher and marked.pipeline.get_vocab_size() > teacher.vocab_size:
        raise InputError(
            f"the corpus has conversations, and teacher={recipe.teacher} has no tokens for their "
            "markers. Tune it with `lacuna finetune chat` first."
        )
    return marked


def template_of(recipe: Recipe, run: RunFolder) -> str:
    """That with which the run's finished tokenizer writes conversations."""
    vocabulary = tokenizers.vocabulary(run.tokenizer)
    marked = with_markers(tokenizers.from_run(run.tokenizer), recipe, run)
    if marked.pipeline.get_vocab_size() > vocabulary.size:
        raise InputError(
            f"train.phases: a phase has conversations, and the tokenizer of {run.shown} was made "
            f"without their markers. Continue its model in a new run, with model.init={run.shown}, "
            "or start a new one that has this phase."
        )
    template = str(marked.chat_template)
    if recipe.data.mask_documents and chat_in(run.tokenizer, template).end == vocabulary.bos:
        raise InputError(
            "this model ends a turn as it ends a document, so data.mask_documents would hide "
            "each question from its answer. Set it to false."
        )
    return template


def _own_template(recipe: Recipe, run: RunFolder) -> str | None:
    """Once the run has trained, the model that it began from may be gone."""
    model, path = recipe.model.init or recipe.teacher, recipe.tokenizer.path
    if model and run.has_trained and (kept := imported.usage(run.init).get("chat_template")):
        return kept if isinstance(kept, str) else kept.get("default")
    with suppress(InputError):
        if name := located(model) if model else path:
            return tokenizers.from_path(name).chat_template
    return None
