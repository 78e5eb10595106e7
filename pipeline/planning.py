"""A recipe's size, without allocating it."""

from typing import Any

from pipeline.recipe import Recipe
from pipeline.run_folder import RunFolder
from training import memory


def plan(recipe: Recipe) -> dict[str, Any]:
    vocabulary = recipe.expected_vocabulary
    if recipe.model.init or recipe.tokenizer.path:
        from data_prep.tokenizer import folder as tokenizers
        from pipeline.starting import with_shape

        recipe = with_shape(recipe, RunFolder.at(recipe.out))
        draft = tokenizers.from_path(str(recipe.tokenizer.path))
        vocabulary = tokenizers.fitted(draft, recipe.objective)[2]
    arch, train = recipe.architecture(vocabulary), recipe.train
    return {
        "family": recipe.model.family,
        "parameters": arch.parameters,
        "vocabulary": arch.vocab_size,
        "tokens": train.steps * train.batch_size * recipe.data.seq_len,
        "state_bytes_per_worker": memory.state(arch, train.zero, recipe.cluster.workers),
    }


def describe(figures: dict[str, Any]) -> str:
    return (
        f"{figures['parameters']:,} parameters ({figures['family']}, "
        f"{figures['vocabulary']:,} pieces)\n"
        f"Up to {figures['tokens']:,} tokens of training\n"
        f"{figures['state_bytes_per_worker'] / 2**30:,.2f} GiB a worker for weights, gradients and "
        "the optimizer, before activations"
    )
