"""What a run costs, and the keys of `train` with which it spends `train.budget`."""

import math
from typing import NamedTuple

from data_prep.errors import InputError
from pipeline.recipe.files import only, section_of, shipped_keys
from pipeline.recipe.phases import in_phase, reached
from pipeline.recipe.schema import Recipe, validate
from pipeline.resolve import choices, jobs, rules
from pipeline.resolve.choices import Choices, Facts, rounded
from pipeline.resolve.hardware import Hardware
from training.parallel.split import Split
from training.perf import timing
from training.settings import MAX_COUNT, ModelSettings, TrainSettings

EVALUATING = 0.08
"""The share of a budget that evaluations may take."""
_FEWEST_HELD_OUT = 64


class Pace(NamedTuple):
    """What turns a time into steps: the hardware, and its measured times over the estimates."""

    hardware: Hardware = Hardware()
    for_size: float = 1
    for_steps: float | None = None
    """None until the workers have been timed."""


def is_wanted(recipe: Recipe) -> bool:
    return bool(recipe.train.budget or recipe.model.size)


def step_seconds(recipe: Recipe, hardware: Hardware) -> float:
    """The estimate for a recipe that has one phase."""
    device, node_size = hardware.node(recipe.cluster)
    worker = jobs.worker(recipe, device.kind, device.precision, node_size)
    rows = worker.most_rows(device.memory)
    split = Split.of(recipe.train.batch_size, worker.layout.replicas, rows)
    return timing.step_seconds(worker, split, device, hardware.network)


def _flops_per_token(recipe: Recipe) -> float:
    arch, teacher = recipe.architecture(), jobs.teacher_of(recipe)
    return timing.flops_per_token(arch, recipe.objective, recipe.data.seq_len, teacher)


def flops(recipe: Recipe) -> float:
    """Those of the whole run."""
    arch, teacher = recipe.architecture(), jobs.teacher_of(recipe)
    return sum(
        phase.tokens * timing.flops_per_token(arch, recipe.objective, phase.data.seq_len, teacher)
        for phase in reached(recipe)
    )


def teaching_flops(recipe: Recipe, rows: int | None) -> float:
    """Those of a teacher whose logits are stored, and so computed once for each of the rows."""
    if not (recipe.stores_logits and recipe.imported_teacher):
        return 0
    tokens = min(
        sum(phase.tokens for phase in reached(recipe)),
        _taught_rows(recipe, rows) * recipe.data.seq_len,
    )
    return tokens * recipe.imported_teacher.flops(recipe.data.seq_len, 1) / 3


def _taught_rows(recipe: Recipe, rows: int | None) -> float:
    copies = 1 if recipe.task.name else recipe.objective.stored_copies(recipe.data)
    return copies * (rows or math.inf)


def step_cost(recipe: Recipe, hardware: Hardware, slowness: float) -> float:
    """In the budget's own unit, for a recipe that has one phase."""
    if recipe.train.budget_seconds:
        return slowness * step_seconds(recipe, hardware)
    return recipe.train.batch_size * recipe.data.seq_len * _flops_per_token(recipe)


def evaluation_steps(recipe: Recipe) -> float:
    """An evaluation takes as long as so many steps. It has one pass, and the whole softmax."""
    worker = jobs.worker(recipe, "cpu", "fp32", 1)
    share = _flops_per_token(in_phase(recipe)) / 3 / timing.computed_flops(worker)
    return share * recipe.train.eval_examples / worker.train.batch_size


def cost(recipe: Recipe, pace: Pace) -> float:
    """That of the whole run. A time includes the evaluations."""
    slowness, train = pace.for_steps or pace.for_size, recipe.train
    steps = (
        phase.steps * step_cost(in_phase(recipe, phase), pace.hardware, slowness)
        for phase in reached(recipe)
    )
    evaluations = math.ceil(train.steps / train.eval_every) if train.budget_seconds else 0
    return sum(steps) * (1 + evaluations * evaluation_steps(recipe) / train.steps)


def _teaching(recipe: Recipe, facts: Facts, pace: Pace) -> float:
    """The part of the budget that goes to the logits of the rows that the run reads first."""
    if not (recipe.stores_logits and recipe.imported_teacher):
        return 0
    seq_len, phases = recipe.data.seq_len, reached(recipe)
    ratio = recipe.imported_teacher.flops(seq_len, 1) / 3 / _flops_per_token(recipe)
    of_row = cost(recipe, pace) * seq_len / sum(phase.tokens for phase in phases)
    afforded = (recipe.train.budget_amount / of_row - facts.taught) / (1 + ratio)
    lacking = _taught_rows(recipe, facts.rows) - facts.taught
    return max(0, min(afforded, lacking)) * ratio * of_row


def for_training(recipe: Recipe, facts: Facts, pace: Pace) -> Choices:
    """Decide the keys of `train`, with the steps that the budget allows a model of this size."""
    if not is_wanted(recipe):
        return choices.for_training(recipe, facts)
    asked = recipe.train.eval_examples
    if 0 < facts.held_out < asked:  # only the rows that are there take time
        chosen = for_training(recipe.changed("train", eval_examples=facts.held_out), facts, pace)
        if chosen.recipe.train.eval_examples == facts.held_out:
            chosen.recipe = chosen.recipe.changed("train", eval_examples=asked)
        return chosen
    if recipe.model.size:
        recipe = choices.with_keys(recipe, {"train.lr": rounded(_rate(recipe))})
    chosen = (
        _spent(recipe, facts, pace) if recipe.train.budget else choices.for_training(recipe, facts)
    )
    train = chosen.recipe.train
    passes = choices.passes(chosen.recipe, facts.rows) if facts.rows else 0
    if recipe.model.size:
        chosen.choose({"train.warmup_steps": rules.warmup_steps(train.steps)})
    if recipe.model.size and train.optimizer == "muon" and train.lr:
        decay = rules.weight_decay(train.lr, train.steps, passes * recipe.objective.predicted)
        chosen.choose({"train.weight_decay": rounded(decay)})
    told = ("train.steps", "train.eval_every", *["train.warmup_steps"] * bool(recipe.model.size))
    others = [line for line in chosen.lines if not line.removeprefix("Chose ").startswith(told)]
    chosen.lines = [*_reasons(chosen.recipe, passes, facts, pace), *others]
    return chosen


def _rate(recipe: Recipe) -> float:
    """The shipped recipe's, carried over from its own width."""
    shipped = shipped_keys((recipe.given or {}).get("extends"))
    width = section_of(shipped, "model").get("hidden", ModelSettings.model_fields["hidden"].default)
    base: TrainSettings = validate(TrainSettings, section_of(shipped, "train"), "train.")
    return rules.rate(base.lr, int(width), recipe.model.hidden)


def _spent(recipe: Recipe, facts: Facts, pace: Pace) -> Choices:
    given = only(recipe.given or {}, lambda key: key != "train.steps")  # the budget replaced that
    recipe = recipe.model_copy(update={"given": given})
    steps = recipe.train.steps
    for _ in range(5):  # the phases and the evaluations follow from the steps
        chosen = choices.for_training(recipe.changed("train", steps=steps), facts)
        train = chosen.recipe.train
        count = EVALUATING * steps / evaluation_steps(chosen.recipe)
        every = math.ceil(train.steps / max(1, int(count)))
        chosen.choose({"train.eval_every": max(train.eval_every, every)})
        if count < 0.5 and train.budget_seconds:
            fewer = max(_FEWEST_HELD_OUT, round(2 * count * train.eval_examples))
            chosen.choose({"train.eval_examples": min(train.eval_examples, fewer)})
        left = recipe.train.budget_amount - _teaching(chosen.recipe, facts, pace)
        steps = round(train.steps * left / cost(chosen.recipe, pace))
        if not 1 <= steps <= MAX_COUNT:
            raise InputError(
                f"train.budget={recipe.train.budget} would give {steps:,} steps, and a run takes "
                f"from 1 to {MAX_COUNT:,}. It is a time, as in 10min, or a number of FLOPs."
            )
    return chosen


def _reasons(recipe: Recipe, passes: float, facts: Facts, pace: Pace) -> list[str]:
    def spelt(*keys: str) -> str:
        flat = recipe.flat()
        return " ".join(f"{key}={flat[key]}" for key in keys if not recipe.was_given(key))

    train, lines = recipe.train, []
    tokens = sum(phase.tokens for phase in reached(recipe))
    if recipe.model.size:
        keys = spelt("model.layers", "model.hidden", "model.heads", "model.ffn")
        has_tokenizer = recipe.tokenizer.path or recipe.data.prepared
        keys += f" {spelt(*['tokenizer.vocab_size'] * (not has_tokenizer), 'data.seq_len')}"
        why = f"that is {recipe.architecture().parameters_in_words}"
        if recipe.model.size == "auto":
            why += f", which learn the most from {tokens:,} tokens"
            why += f" in {passes:.1f} passes" if passes > 1 else ""
        lines.append((keys.strip(), why))
        keys = spelt("train.batch_size", "train.lr", "train.warmup_steps", "train.weight_decay")
        lines.append((keys, "they suit this width and these tokens"))
    if train.budget:
        share = (cost(recipe, pace) + _teaching(recipe, facts, pace)) / train.budget_amount
        why = f"they fill train.budget={train.budget}"
        if share < 0.9:
            why = f"more than these {passes:.1f} passes would only harm, so the run takes "
            why += f"{share:.0%} of train.budget={train.budget}"
        if train.budget_seconds:
            name = pace.hardware.node(recipe.cluster)[0].name
            speed = "measured" if pace.for_steps else "estimated"
            why += f", at the {speed} speed of {recipe.cluster.workers:,} × {name}"
        lines.append((f"train.steps={train.steps}", why))
    if not recipe.task.name:
        keys = spelt("train.eval_every", "train.keep_best").lower()
        lines.append((keys, "the step with the best held-out loss is exported"))
    return [f"Chose {keys}: {why}." for keys, why in lines if keys]


def plain(recipe: Recipe) -> Recipe:
    """Without the two keys, once all that they stand for is chosen."""
    return recipe.changed("train", budget=None).changed("model", size=None)
