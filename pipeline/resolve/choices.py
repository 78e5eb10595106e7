"""The settings that follow from the situation: the model to continue, the corpus and the length.

They are chosen once, before the first step, and stored as plain keys. A given key always wins.
"""

import math
from typing import Any, NamedTuple

from data_prep.costs import estimate
from data_prep.tasks.base import CHAT, TASKS
from pipeline.recipe.files import LENGTH_KEYS, section_of, shipped_keys
from pipeline.recipe.phases import reached, with_steps
from pipeline.recipe.schema import Recipe, validate
from training.families import FOREIGN
from training.model import student
from training.settings import TrainSettings

NOTABLE_PASSES = 4
"""Beyond these, repeated text is worth much less than new text (Muennighoff et al., 2023)."""
OF_SHARDS = (
    *("tokenizer.vocab_size", "data.seq_len", "data.holdout", "data.noised_copies"),
    *("objective.online", "objective.train_mask", "objective.pair_weight"),
)
"""The chosen keys that the shards rest on."""
_PASSES = 3
"""A small decoder's held-out loss is lowest after about so many, and a trained model's too."""
_CHAT_PASSES = 2
_NOISED_PASSES = 12
"""With fresh noise, or a teacher, a model gains until each token has been a target this often."""
_BYTES_PER_PIECE = 120
"""A piece that is rarer than this in the corpus cannot be learnt."""
_HELD_OUT_BYTES = 30_000
_SHORT_DOCUMENT_BYTES = 100
_MOST_COPIES, _MOST_COPIED_BYTES = 200, 100e6
_MOST_BYTES_A_TOKEN = 4.5
_EVALUATIONS = 10
_MOST_STEPS_APART = 1000
_FEWEST_STEPS = 200
_STEPS_A_PASS = 100
_FEWEST_BATCH_TOKENS = 4096
_UNLIKELIHOOD, _LOOPING_PARAMETERS = 6.0, 4e6
"""The weight against a chat model's repeats, and the size beyond which it fades."""
_USUAL_WEIGHT = 0.1
"""The root mean square up to which a trained matrix takes the usual rate."""
LENGTHS = [f"train.{key}" for key in LENGTH_KEYS]
_WEIGHTS_OF_LOSS = [f"distill.{name}" for name in ("soft", "hard", "cosine", "hidden", "relations")]
_FOR_NEW_MODELS = (
    *("optimizer", "muon_momentum", "muon_scale", "beta1", "beta2", "eps", "weight_decay", "clip"),
    *("decay_share", "decay_until", "locality_share", "matching_head", "softmax_stride"),
    *("phases", "ramp_steps"),
)
"""The keys of `train` that a recipe tunes for random first weights."""


class Facts(NamedTuple):
    """What is known of a run. Before it has its shards, that is an estimate, or nothing."""

    rows: int | None = None
    """Those of one pass over its text or its examples."""
    weight_size: float = 0
    """The root mean square of the trained matrices that it starts from."""
    lacks_head: bool = False
    """Whether that model has no weights with which to predict tokens."""
    is_made_by_muon: bool = False
    held_out: int = 0
    """The rows of its held-out text or examples."""
    taught: int = 0
    """The rows for which it has a teacher's logits already."""


class Choices:
    """A recipe as it is being decided, with a line for the user on each decision."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.lines: list[str] = []
        self.provisional: list[str] = []
        """Those on the decisions that rest on estimates, and will be made again."""

    def choose(self, keys: dict[str, Any], why: str = "") -> None:
        """Set those of the keys that the user has left open."""
        before, changed = self.recipe.flat(), []
        for key, value in keys.items():
            if key in before and not self.recipe.was_given(key):
                section, _, name = key.partition(".")
                self.recipe = self.recipe.changed(section, **{name: value})
                if value != before[key]:
                    changed.append(f"{key}={str(value).lower()}")
        if why and changed:
            self.lines.append(f"Chose {' '.join(changed)}: {why}.")

    def reset(self, section: str, *names: str) -> None:
        """Undo the recipe's tuning of these keys, where the section has them."""
        usual = type(getattr(self.recipe, section)).model_fields
        self.choose({f"{section}.{name}": usual[name].default for name in names if name in usual})


def with_keys(recipe: Recipe, keys: dict[str, Any]) -> Recipe:
    """With those of the keys that the user has left open."""
    chosen = Choices(recipe)
    chosen.choose(keys)
    return chosen.recipe


def for_shards(recipe: Recipe, text_bytes: float | None) -> Choices:
    """Decide the keys that the shards are made by, given the corpus's size if that is known."""
    chosen = Choices(recipe)
    if recipe.task.name:
        return chosen
    if _starts_trained(recipe):
        chosen.reset("objective", "train_mask", "pair_weight")
    trains_tokenizer = not (recipe.tokenizer.path or recipe.data.prepared)
    if trains_tokenizer and not recipe.was_given("tokenizer.vocab_size"):
        chosen.recipe = chosen.recipe.changed("tokenizer", may_be_smaller=True)
    if not text_bytes:
        return chosen

    small: dict[str, float] = {}
    if trains_tokenizer:
        small["tokenizer.vocab_size"] = pieces(recipe.tokenizer.vocab_size, text_bytes)
    if not (recipe.data.valid or recipe.data.prepared):
        share = min(0.1, rounded(_HELD_OUT_BYTES / text_bytes))
        small["data.holdout"] = max(recipe.data.holdout, share)
    chosen.choose(small, f"the corpus has only about {rounded(text_bytes) / 1e6:,g} MB of text")

    if recipe.objective.noisy and not recipe.objective.online:
        _choose_fresh_noise(chosen, text_bytes)
    return chosen


def pieces(wanted: int, text_bytes: float) -> int:
    """A vocabulary that so much text can teach."""
    return min(wanted, max(500, int(rounded(text_bytes / _BYTES_PER_PIECE))))


def _choose_fresh_noise(chosen: Choices, text_bytes: float) -> None:
    """Store a copy for each pass, or make the noise online if those would be too many."""
    recipe = chosen.recipe
    read = min(text_bytes, _SHORT_DOCUMENT_BYTES * (recipe.data.max_documents or math.inf))
    read *= recipe.data.like_share if recipe.data.like else 1
    # This takes no account of the vocabulary, so that `data.prepared` gives the same copies.
    rows = estimate.rows(
        math.ceil(read / _MOST_BYTES_A_TOKEN), recipe.objective, recipe.data.seq_len
    )
    unlimited = for_training(recipe.changed("objective", online=True), Facts(rows)).recipe
    copies = math.ceil(1.25 * passes(unlimited, rows))  # some of the text is held out, or dropped
    if copies <= recipe.data.noised_copies or recipe.was_given("data.noised_copies"):
        return
    is_cheap = copies <= _MOST_COPIES and copies * text_bytes <= _MOST_COPIED_BYTES
    keys = {"data.noised_copies": copies} if is_cheap else {"objective.online": True}
    chosen.choose(keys, "the text is repeated, and each pass gets fresh noise")


def expected_rows(recipe: Recipe, text_bytes: float) -> int:
    tokens = text_bytes / estimate.bytes_per_token(recipe.tokenizer.vocab_size)
    return estimate.rows(math.ceil(tokens), recipe.objective, recipe.data.seq_len)


def passes(recipe: Recipe, rows: int) -> float:
    """How often the run goes over a corpus of so many rows."""
    of_corpus = (phase for phase in reached(recipe) if phase.data.paths == recipe.data.paths)
    return sum(phase.tokens for phase in of_corpus) / recipe.data.seq_len / rows


def warn_of_passes(passes: float, who: str = "The run") -> list[str]:
    if passes <= 1.01 * NOTABLE_PASSES:
        return []
    return [
        f"{who} makes {passes:,.1f} passes over its text. After {NOTABLE_PASSES}, repeated text "
        "is worth much less than new text, so more of it would give a better model."
    ]


def for_training(recipe: Recipe, facts: Facts) -> Choices:
    """Decide the keys of `train`."""
    chosen = Choices(recipe)
    shipped = shipped_keys((recipe.given or {}).get("extends"))
    written = section_of(shipped, "train")
    base: TrainSettings = validate(TrainSettings, written, "train.")
    is_for_students = recipe.teacher and ("distill" in shipped or not shipped)
    # Then the run does something else than what its shipped recipe's optimizer was set for.
    is_tuning = recipe.task.name or (_starts_trained(recipe) and not is_for_students)
    if is_tuning:
        chosen.reset("train", *_FOR_NEW_MODELS)
    _choose_length(chosen, facts.rows, base)
    if is_tuning:
        _choose_tuning(chosen, facts)
    else:
        _choose_from_recipe(chosen, base, has_rate="lr" in written)
    every = min(math.ceil(chosen.recipe.train.steps / _EVALUATIONS), _MOST_STEPS_APART)
    if recipe.task.name:  # its score is given for the examples that would rank its steps
        chosen.choose({"train.eval_every": every}, "to follow the held-out scores")
    else:
        keys = {"train.eval_every": every, "train.keep_best": True}
        chosen.choose(keys, "the step with the best held-out loss is exported")
    return chosen


def _starts_trained(recipe: Recipe) -> bool:
    if recipe.model.init or not (recipe.imported and recipe.imported_teacher):
        return bool(recipe.model.init) and not recipe.model.reset
    shapes = recipe.imported, recipe.imported_teacher
    return student.start_of(*shapes, recipe.distill, recipe.model.reset) != "random"


def _choose_length(chosen: Choices, rows: int | None, base: TrainSettings) -> None:
    task = chosen.recipe.task.name
    if task:
        size = TASKS[task].batch_size
        if task == CHAT and rows:  # a row holds several conversations
            size = min(size, math.ceil(rows / _STEPS_A_PASS))
        chosen.choose({"train.batch_size": size})
    has_budget = chosen.recipe.train.budget
    if rows and (has_budget or not chosen.recipe.was_given(*LENGTHS)):
        (_choose_passes_of_task if task and not has_budget else _fit_to_corpus)(chosen, rows)
    _stretch_phases(chosen, rows, base)
    chosen.recipe = with_steps(chosen.recipe, rows)


def _choose_passes_of_task(chosen: Choices, rows: int) -> None:
    count = _CHAT_PASSES if chosen.recipe.task.name == CHAT else _PASSES
    steps = math.ceil(count * rows / chosen.recipe.train.batch_size)
    if chosen.recipe.teacher and not chosen.recipe.model.init and steps < _FEWEST_STEPS:
        chosen.choose({"train.steps": _FEWEST_STEPS}, "a new student needs more than a few passes")
    else:
        chosen.choose({"train.epochs": float(count)})


def most_passes(recipe: Recipe) -> int:
    """After more, the model would learn its text by heart."""
    most = _PASSES
    is_continued = recipe.model.init and _starts_trained(recipe)
    is_noisy = recipe.objective.noisy and not recipe.task.name
    if (is_noisy and not is_continued) or recipe.teacher:
        most = round(_NOISED_PASSES / max(recipe.objective.predicted, 0.1))
    if is_noisy and not recipe.objective.online:
        most = min(most, max(_PASSES, recipe.data.noised_copies))
    return most


def _fit_to_corpus(chosen: Choices, rows: int) -> None:
    """Shorten a run that would learn its text by heart."""
    recipe, most = chosen.recipe, most_passes(chosen.recipe)
    if recipe.train.steps * recipe.train.batch_size <= most * rows:
        return
    least = math.ceil(_FEWEST_BATCH_TOKENS / recipe.data.seq_len)
    size = min(recipe.train.batch_size, max(least, most * rows // (5 * _FEWEST_STEPS)))
    size = recipe.train.batch_size if recipe.was_given("train.batch_size") else size
    steps = min(recipe.train.steps, math.ceil(most * rows / size))
    starts = [phase.from_step for phase in recipe.train.phases]
    if recipe.was_given("train.phases") and max(starts, default=0) > steps:
        return  # the user's phases count on the recipe's length
    keys = {"train.steps": steps, "train.batch_size": size}
    chosen.choose(keys, f"after {most} passes the model would learn this text by heart")


def _stretch_phases(chosen: Choices, rows: int | None, base: TrainSettings) -> None:
    """A recipe's phases and ramp keep their share of the run, and their share of the batch."""
    recipe, train = chosen.recipe, chosen.recipe.train
    longest = math.inf if recipe.family.relative_positions else recipe.model.max_positions
    own = []
    for phase in [] if recipe.was_given("train.phases") else train.phases:
        size = phase.batch_size and math.ceil(phase.batch_size * train.batch_size / base.batch_size)
        length = phase.seq_len and max(recipe.data.seq_len, min(phase.seq_len, longest))
        own.append(phase.model_copy(update={"batch_size": size, "seq_len": length}))
    chosen.choose({"train.phases": own})
    tokens = train.epochs * rows * recipe.data.seq_len if train.epochs and rows else train.tokens
    whole = sum(phase.tokens for phase in reached(chosen.recipe.changed("train", steps=base.steps)))
    ratio = tokens / whole if tokens else train.steps / base.steps
    starts = {math.ceil((phase.from_step - 1) * ratio) + 1: phase for phase in own}
    stretched = [phase.model_copy(update={"from_step": step}) for step, phase in starts.items()]
    chosen.choose({"train.ramp_steps": round(train.ramp_steps * ratio), "train.phases": stretched})
    steps = with_steps(chosen.recipe, rows).train.steps
    chosen.choose({"train.phases": [phase for phase in stretched if phase.from_step <= steps]})
    if ratio != 1 and own and chosen.recipe.train.phases:
        firsts = ", ".join(f"{phase.from_step:,}" for phase in chosen.recipe.train.phases)
        chosen.lines.append(f"Chose train.phases from step {firsts}: as far in as the recipe's.")


def _choose_from_recipe(chosen: Choices, base: TrainSettings, has_rate: bool) -> None:
    """Carry a recipe's own schedule over to the run's length, and to another optimizer."""
    recipe = chosen.recipe
    steps, hidden = recipe.train.steps, max(recipe.model.hidden, 128)
    if recipe.teacher and not has_rate:
        why = "the rate for a student of this width"
        chosen.choose({"train.lr": rounded(0.128 / hidden)}, why)
    elif base.optimizer != "adamw" and recipe.train.optimizer == "adamw":
        usual = {f"train.{k}": TrainSettings.model_fields[k].default for k in ("beta1", "beta2")}
        why = f"the recipe's are for {base.optimizer}"
        chosen.choose({"train.lr": rounded(0.25 / hidden), **usual}, why)
    scaled = round(base.warmup_steps * steps / base.steps)
    warmup = max(scaled, min(base.warmup_steps, steps // 10))
    chosen.choose({"train.warmup_steps": warmup}, f"the run has {steps:,} steps")


def _choose_tuning(chosen: Choices, facts: Facts) -> None:
    """Small steps, which keep what trained weights know."""
    recipe = chosen.recipe
    steps = recipe.train.steps
    rate = 5e-5 * (768 / max(recipe.model.hidden, 128)) ** 1.5  # narrower models take larger steps
    rate *= max(1, facts.weight_size / _USUAL_WEIGHT)
    if recipe.family is FOREIGN:  # the rule was not tried on its kind, and too high a rate harms
        rate /= 5
    if recipe.teacher and not recipe.model.init:  # it has lost layers, and must move further
        rate *= 2
    optimizer = recipe.train.optimizer if recipe.was_given("train.optimizer") else "muon"
    suits_muon = recipe.task.name and facts.is_made_by_muon and optimizer == "muon"
    if suits_muon and not recipe.was_given("train.lr"):
        # The rate is that of the tables and the head, and the matrices take far smaller steps.
        # A model that normalises after each layer loses what it knows at the higher one.
        rate, scale = (2e-2, 0.02) if recipe.imported and recipe.imported.pre_norm else (6e-3, 0.06)
        if recipe.task.name == CHAT:  # at that rate, its table learns the answers by heart
            rate, scale = rate / 4, scale * 4
        narrowness = 128 / max(recipe.model.hidden, 128)
        rate, scale = rate * narrowness**2, rounded(scale / narrowness**0.5)
        muon = {"train.optimizer": "muon", "train.muon_scale": scale}
        chosen.choose(muon, "Muon pretrained this model, and fine-tunes it better than AdamW")
    chosen.choose({"train.decay": "linear", "train.final_lr_share": 0.0})
    keys = {"train.lr": rounded(rate), "train.warmup_steps": min(steps // 10, 2000)}
    source, optimizer = recipe.model.init or recipe.teacher, chosen.recipe.train.optimizer
    chosen.choose(keys, f"the rate suits the weights of {source}, under {optimizer}")
    if facts.lacks_head and not recipe.task.name:
        why = "a new head learns alone at first, or it would wreck the layers below it"
        chosen.choose({"train.head_steps": min(math.ceil(steps / 2), _FEWEST_STEPS)}, why)
    if recipe.task.name == CHAT and not recipe.teacher:
        share = min(1, _LOOPING_PARAMETERS / recipe.architecture().parameters)
        weight = round(_UNLIKELIHOOD * share, 0)
        why = "so small a model would repeat itself, and seldom end an answer"
        chosen.choose({"task.unlikelihood": weight}, why)
    has_long_rows = recipe.task.name in (None, CHAT)
    if has_long_rows:  # else evaluating a large model would take longer than training it
        rows = max(64, steps * recipe.train.batch_size // (2 * _EVALUATIONS))
        chosen.choose({"train.eval_examples": min(recipe.train.eval_examples, rows)})
    teacher = None if has_long_rows else recipe.imported_teacher
    compares_layers = teacher and recipe.distill.cosine and not teacher.relative
    if compares_layers and not recipe.was_given(*_WEIGHTS_OF_LOSS):
        chosen.choose({"distill.hidden": 20.0}, "the student follows its teacher layer by layer")


def rounded(value: float) -> float:
    return float(f"{value:.2g}")
