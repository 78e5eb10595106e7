"""Finds the shape and the batch that `model.size` stands for, by the `rules`."""

import bisect
import math
from collections.abc import Callable

from data_prep.errors import InputError
from pipeline.recipe import layout
from pipeline.recipe.phases import in_phase, reached
from pipeline.recipe.schema import Recipe, check_lengths, validate
from pipeline.resolve import choices, jobs, rules
from pipeline.resolve.budget import Pace, step_cost
from training.perf.memory import USABLE
from training.settings import MAX_COUNT, ModelSettings

RowsOf = Callable[[Recipe], int | None]
"""The rows of one pass over the text, under a recipe's vocabulary and row length."""
_SAVINGS: tuple[rules.Keys, ...] = (
    {},
    {"train.zero": 3},
    {"train.zero": 3, "train.activation_checkpointing": True},
)


def sized(recipe: Recipe, rows_of: RowsOf, pace: Pace, text_bytes: float | None = None) -> Recipe:
    """The recipe with the shape, the batch and the steps that its `model.size` stands for.

    Until the run has shards, there are `text_bytes`, and the vocabulary and the rows are open too.
    """
    size = recipe.model.size
    if not size:
        return recipe
    if recipe.imported:
        if recipe.was_given("model.size"):
            raise InputError(
                "model.size shapes a new model of Lacuna's own families. With model.init, "
                "model.config or a teacher, leave it out. train.budget works with those too."
            )
        return recipe.changed("model", size=None)

    def at(width: int) -> Recipe:
        return _with_length(_at_width(recipe, width, text_bytes), rows_of, pace)

    def excess(width: int) -> float:
        """The log of how much too large a model of this width is."""
        candidate = at(width)
        if size != "auto":
            return math.log(candidate.architecture().parameters / size)
        seq_len, parameters = candidate.data.seq_len, weights_in_layers(candidate)
        afforded = candidate.train.steps * candidate.train.batch_size * seq_len
        text = (rows_of(candidate) or math.inf) * seq_len
        wanted = rules.tokens_for(parameters, choices.most_passes(candidate) * text)
        return math.log(max(wanted / afforded, parameters / rules.most_parameters(text)))

    widths = _widths(recipe)
    above = bisect.bisect(widths, 0.0, key=excess)
    best = at(min(widths[max(0, above - 1) : above + 1], key=lambda width: abs(excess(width))))
    if size != "auto":
        best = _with_length(_with_parameters(best, size), rows_of, pace)
    return check_lengths(best)


def _widths(recipe: Recipe) -> list[int]:
    """Those that fit the keys that the user gave."""
    widths = [recipe.model.hidden] if recipe.was_given("model.hidden") else rules.WIDTHS
    fitting, problem = [], None
    for width in widths:
        shaped = choices.with_keys(recipe, _shape(recipe, width))
        try:
            model = validate(ModelSettings, shaped.model.model_dump(exclude={"size"}), "model.")
        except InputError as error:
            problem = str(error)
            continue
        problem = recipe.family.problem(model) or layout.problem(shaped)
        fitting += [] if problem else [width]
    if not fitting:
        raise InputError(str(problem))
    return fitting


def _shape(recipe: Recipe, width: int) -> rules.Keys:
    arch = recipe.architecture()
    keys = rules.shape(width, arch.gated)
    if arch.experts:  # the active ones share out the neurons, in widths that a GPU takes
        keys["model.ffn"] = 8 * math.ceil(keys["model.ffn"] / arch.active_experts / 8)
    keys["model.ffn"] += -keys["model.ffn"] % recipe.grain(1)
    return keys | dict.fromkeys(["model.kv_heads", "model.head_size", "model.decoder_layers"])


def _at_width(recipe: Recipe, width: int, text_bytes: float | None) -> Recipe:
    keys = _shape(recipe, width)
    if text_bytes is not None and not recipe.data.prepared:
        keys |= rules.rows(width)
        if recipe.was_given("model.max_positions"):
            keys["data.seq_len"] = min(keys["data.seq_len"], recipe.model.max_positions)
        if text_bytes:
            keys["tokenizer.vocab_size"] = choices.pieces(keys["tokenizer.vocab_size"], text_bytes)
        if recipe.tokenizer.path:
            del keys["tokenizer.vocab_size"]
    recipe = choices.with_keys(recipe, keys)
    positions = max(recipe.model.max_positions, recipe.data.seq_len)
    return choices.with_keys(recipe, {"model.max_positions": positions})


def _with_parameters(recipe: Recipe, size: int) -> Recipe:
    """The feed-forward layers make up for the steps between the widths."""
    have, ffn = recipe.architecture().parameters, recipe.architecture().ffn
    each = recipe.changed("model", ffn=ffn + 1).architecture().parameters - have
    grain = recipe.grain(8 if recipe.model.hidden < 256 else 64)
    wanted = min(max(ffn + (size - have) / each, ffn / 1.5), 1.5 * ffn)
    recipe = choices.with_keys(recipe, {"model.ffn": grain * max(1, round(wanted / grain))})
    if not 0.8 < (have := recipe.architecture().parameters) / size < 1.25:
        raise InputError(
            f"model.size={size} cannot hold: beside the other keys of the model and its "
            f"{recipe.expected_vocabulary.size:,} pieces, the nearest has {have:,} parameters."
        )
    return recipe


def weights_in_layers(recipe: Recipe) -> int:
    """The active parameters beside the embeddings."""
    arch = recipe.architecture()
    weights = (each for each in arch.weights.values() if each.layer or each.sublayer)
    return sum(each.active_size(arch.active_experts) for each in weights)


def _with_length(recipe: Recipe, rows_of: RowsOf, pace: Pace) -> Recipe:
    """With the batch for the tokens that it gets, and about the steps that it can afford."""
    train, seq_len, rows = recipe.train, recipe.data.seq_len, rows_of(recipe)
    has_length = recipe.was_given(*choices.LENGTHS)
    most = rows * seq_len * choices.most_passes(recipe) if rows else math.inf
    if train.budget and recipe.model.size != "auto" and not has_length:
        suiting = rules.tokens_for(weights_in_layers(recipe), most)
        recipe = recipe.changed("train", budget=None, tokens=round(suiting))
        train = recipe.train
    tokens: float = train.tokens or train.steps * train.batch_size * seq_len
    if train.epochs and rows:
        tokens = train.epochs * rows * seq_len
    elif not (train.tokens or train.budget):
        return _tuned(recipe, tokens, pace, keeps_batch=True)  # its steps count on that
    usual = recipe
    for _ in range(4):  # the batch follows from the tokens, and its speed decides those
        recipe = _tuned(usual, min(tokens, most) if train.budget else tokens, pace)
        each = recipe.train.batch_size * seq_len
        if train.budget:
            price = step_cost(in_phase(recipe, reached(recipe)[0]), pace.hardware, pace.for_size)
            tokens = each * train.budget_amount / price
    return recipe.changed("train", steps=min(max(1, round(tokens / each)), MAX_COUNT))


def _batch(recipe: Recipe, tokens: float) -> rules.Keys:
    """A round number of rows. Only a time depends on the workers, so only then does this."""
    replicas = recipe.cluster.workers // recipe.parallelism.row_workers
    group = replicas if recipe.train.budget_seconds else 1
    rows = max(4, rules.batch_tokens(tokens, recipe.model.hidden) / recipe.data.seq_len) / group
    grain = 1 << max(0, int(math.log2(rows)) - 2)
    return {"train.batch_size": group * grain * max(1, round(rows / grain))}


def _tuned(recipe: Recipe, tokens: float, pace: Pace, keeps_batch: bool = False) -> Recipe:
    """With the keys that decide a step's time, for a run of so many tokens that fits its device."""
    recipe = choices.with_keys(recipe, {} if keeps_batch else _batch(recipe, tokens))
    if recipe.train.optimizer == "muon":
        recipe = choices.with_keys(recipe, rules.beyond_small(tokens))
    device, node_size = pace.hardware.node(recipe.cluster)
    for keys in _SAVINGS if device.kind != "cpu" else ():
        recipe = choices.with_keys(recipe, keys)
        worker = jobs.worker(recipe, device.kind, device.precision, node_size)
        if worker.peak(1, 2).total <= USABLE * device.memory:
            break
    return recipe
