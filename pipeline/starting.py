"""`model.init`: a run that takes its shape, tokenizer and first weights from another model."""

from data_prep.errors import InputError
from pipeline.display import Display
from pipeline.recipe import Recipe, check_lengths
from pipeline.run_folder import RunFolder
from training import imported
from training.families import FAMILIES
from training.hub.importing import read_architecture, read_weights


def with_shape(recipe: Recipe, run: RunFolder) -> Recipe:
    """The recipe with the shape and the tokenizer of its `model.init`."""
    if not (source := recipe.model.init):
        return recipe
    if recipe.tokenizer.path not in (None, source):
        raise InputError("model.init brings its own tokenizer, so tokenizer.path must be null")
    # Once it has learnt, the run's own copy holds; another `model.init` is then refused by key.
    arch = imported.architecture(run / "init", None if run.has_learnt else source)
    if arch is None:
        family, arch = read_architecture(source)
        kind = FAMILIES[family].model_type
        fitting = [name for name, f in FAMILIES.items() if f.exporter(arch).model_type == kind]
        if recipe.model.family not in fitting:
            raise InputError(
                f"model.init={source} is a {family} model, which model.family="
                f"{recipe.model.family} does not fit. Use a recipe of {' or '.join(fitting)}."
            )
    shape = {
        "layers": max(arch.stacks.values()),
        "hidden": arch.hidden,
        "heads": arch.heads,
        "ffn": arch.ffn,
        "max_positions": arch.positions,
        **{key: getattr(arch, key) for key in recipe.family.own_keys},
    }
    tokenizer = {"path": source, "vocab_size": max(arch.vocab_size, 300)}
    changes = {
        "imported": arch,
        "model": recipe.model.model_copy(update=shape),
        "tokenizer": recipe.tokenizer.model_copy(update=tokenizer),
    }
    return check_lengths(recipe.model_copy(update=changes))


def store_weights(recipe: Recipe, run: RunFolder, display: Display) -> None:
    source, arch = recipe.model.init, recipe.imported
    if not (source and arch) or run.has_learnt or imported.architecture(run / "init", source):
        return
    display.note(f"Starting from {source}, with its shape and tokenizer.")
    weights, lacking = read_weights(source, recipe.family.exporter(arch), arch)
    if lacking:
        display.note(f"It lacks these, which start at random: {', '.join(lacking)}.")
    imported.store(run / "init", source, arch, weights)
