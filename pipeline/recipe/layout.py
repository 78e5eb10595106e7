"""Whether a recipe's model, rows and experts can be split as its `cluster` keys ask."""

from collections.abc import Iterator

from pipeline.recipe.schema import Recipe
from training.model.architecture import Architecture
from training.model.foreign.architecture import ForeignArchitecture
from training.parallel.split import Parallelism


def problem(recipe: Recipe) -> str | None:
    """A message, if its shape does not suit its parallelism or its precision."""
    asked = recipe.parallelism
    found = _cause(recipe, asked)
    if not found:
        return None
    # These divide the workers and fit the nodes wherever the asked one does.
    smaller = [each for each in suitable(recipe, asked.divisors()) if each != asked]
    if not smaller:
        return found
    keys = max(smaller, key=lambda each: each.product).keys_beside(asked)
    return f"{found} {' '.join(keys)} would work."


def suitable(recipe: Recipe, layouts: Iterator[Parallelism]) -> list[Parallelism]:
    return [each for each in layouts if not _cause(recipe, each)]


def _cause(recipe: Recipe, layout: Parallelism) -> str | None:
    arch = recipe.architecture()
    found = arch.layout_problem(layout.tensor, recipe.train.precision)
    return found or _of_rows(recipe, arch, layout) or _of_experts(recipe, arch, layout.expert)


def _of_experts(recipe: Recipe, arch: Architecture, workers: int) -> str | None:
    key = f"cluster.expert_parallel={workers}"
    if workers == 1:
        return None
    if not arch.experts:
        return (
            f"{key} needs a mixture of experts in one of Lacuna's own families, and this is none."
        )
    if recipe.task.name:
        return f"{key} needs the equally long rows of pretraining, and not a task's examples."
    if arch.experts % workers:
        return f"{key} must divide model.experts={arch.experts}, since each worker takes as many."
    return None


def _of_rows(recipe: Recipe, arch: Architecture, layout: Parallelism) -> str | None:
    key, parts = f"cluster.context_parallel={layout.context}", layout.context
    if parts == 1:
        return None
    if recipe.task.name:
        return f"{key} splits the rows of pretraining, and not a task's examples."
    if recipe.teacher and recipe.distill.relations:
        return f"{key} does not work with distill.relations, which compares whole rows."
    models = {"model.heads": (arch, layout.tensor)}
    if recipe.imported_teacher and not recipe.stores_logits:  # tensor parallelism leaves it whole
        models["the teacher's heads"] = recipe.imported_teacher, 1
    for name, (model, tensor) in models.items():
        if isinstance(model, ForeignArchitecture):
            return f"{key} does not work for {model.class_name}, whose attention is not Lacuna's."
        if len(model.stacks) > 1 or model.relative or model.pair_head:
            return (
                f"{key} does not work for the family {recipe.model.family}. It needs one stack "
                "of plain attention that predicts only tokens, as in a GPT or a ModernBERT."
            )
        if model.heads % (parts * tensor):
            times = f" times cluster.tensor_parallel={tensor}" if tensor > 1 else ""
            return (
                f"{key}{times} must divide {name}={model.heads}, since each worker attends with "
                "an equal part."
            )
    lengths = [recipe.data.seq_len, *(phase.seq_len or 0 for phase in recipe.train.phases)]
    for length in lengths:
        if length % parts:
            return f"{key} must divide seq_len={length}, since each worker takes an equal part."
    return None
