"""The recipe keys that training reads."""

import re
from collections.abc import Callable, Container
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_serializer, model_validator

from data_prep.settings import DataSettings, Settings, Weighted, auto_or_bool, listed

# Each limit is far above any published model or run, and catches a slip of the keyboard.
MAX_LAYERS = 1024
MAX_WIDTH = 1 << 16
MAX_POSITIONS = 1 << 20
MAX_COUNT = 1_000_000_000
MAX_BATCH = 1_000_000
_MAX_PHASES = 1000
EXPERT_KEYS = ("experts", "active_experts")
PHASE_SECTIONS = {
    "seq_len": "data",
    "input": "data",
    "batch_size": "train",
    "dropout": "model",
    "rope_base": "model",
}
"""The section of each key that a phase can change."""
_EXAMPLE = "[{from_step: 900, seq_len: 512, batch_size: 8}]"
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_SECONDS = {
    "": 0,
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}


def _quantity(text: Any, units: Container[str]) -> tuple[float, str]:
    """The number and the unit of a text such as `1.5h`, or 0 if it is no such text."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?) *([a-z]*)", str(text).strip().lower())
    return (float(match[1]), match[2]) if match and match[2] in units else (0, "")


class PhaseSettings(Settings):
    """A key that is null stays as it was before."""

    from_step: int = Field(ge=1)
    seq_len: int | None = Field(None, ge=8, le=1 << 20)
    batch_size: int | None = Field(None, ge=1, le=MAX_BATCH)
    dropout: float | None = Field(None, ge=0, lt=1)
    rope_base: float | None = Field(None, gt=1, le=1e12)
    input: str | list[str | Weighted] | None = None
    weights: list[Annotated[float, Field(gt=0)]] | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if len(self.model_dump(exclude_none=True)) == 1:
            raise ValueError("changes nothing")
        return self

    @property
    def changes_data(self) -> bool:
        return bool(self.seq_len or self.input or self.weights)


def parse_phases(value: Any) -> list[PhaseSettings]:
    """Raises `ValueError`, with a message that goes on from "it"."""
    entries = [value] if isinstance(value, dict) else value or []
    if not isinstance(entries, list) or len(entries) > _MAX_PHASES:
        raise ValueError(f"should be a list of up to {_MAX_PHASES:,}, as in {_EXAMPLE}")
    phases = [_parse(entry, number) for number, entry in enumerate(entries, 1)]
    if any(one.from_step >= other.from_step for one, other in pairwise(phases)):
        raise ValueError("should have a from_step that rises from each phase to the next")
    return phases


def _parse(entry: Any, number: int) -> PhaseSettings:
    if isinstance(entry, PhaseSettings):
        return entry
    if not isinstance(entry, dict):
        raise ValueError(f"should list the keys of each phase, as in {_EXAMPLE}")
    keys = _short_keys(entry)
    unknown = [key for key in keys if key not in PhaseSettings.model_fields]
    if unknown:
        known = ", ".join(PhaseSettings.model_fields)
        raise ValueError(f"has {unknown[0]} in phase {number}. A phase takes {known}")
    try:
        keys["input"] = DataSettings.model_validate({"input": keys.get("input")}).input
        return PhaseSettings.model_validate(keys | {"from_step": _whole(keys.get("from_step"))})
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        about = f"whose {first['loc'][0]}" if first["loc"] else "that"
        raise ValueError(f"has a phase, number {number}, {about} {message}") from None


def _short_keys(entry: dict[str, Any]) -> dict[str, Any]:
    """A phase's keys, which may also be written as in a recipe: `data.seq_len`, or nested."""
    keys = {}
    for key, value in entry.items():
        is_section = key in PHASE_SECTIONS.values() and isinstance(value, dict)
        named = {f"{key}.{inner}": v for inner, v in value.items()} if is_section else {key: value}
        for name, inner in named.items():
            section, _, short = str(name).rpartition(".")
            keys[short if PHASE_SECTIONS.get(short) == section else name] = inner
    return keys


def _whole(step: Any) -> Any:
    """A step such as `9e5`, spelt out."""
    try:
        return float(step)
    except (TypeError, ValueError):
        return step


class ModelSettings(Settings):
    family: str
    """The kind of model: one of Lacuna's families, `transformers`, or `FILE.py:Class`."""
    config: str | None = None
    """For those last two: the model's `config.json`, which the keys of its shape change."""
    size: Literal["auto"] | int | None = None
    """The parameters, as in `125M`, from which the shape follows; `auto` suits the run's length."""
    layers: int = Field(2, ge=1, le=MAX_LAYERS)
    """Layers in each stack."""
    decoder_layers: int | None = Field(None, ge=1, le=MAX_LAYERS)
    """BART, MASS and T5: the decoder's layers, where they are not as many."""
    hidden: int = Field(128, ge=2, le=MAX_WIDTH)
    """The width of the hidden states."""
    heads: int = Field(4, ge=1, le=MAX_WIDTH)
    """Attention heads."""
    ffn: int | None = Field(None, ge=1, le=8 * MAX_WIDTH)
    """The width of the feed-forward layer, or of each expert; four times `hidden` when null."""
    experts: int | None = Field(None, ge=1, le=1023)  # the most that a GPU's grouped product takes
    """A mixture's experts in each layer; 8 when null."""
    active_experts: int | None = Field(None, ge=1, le=1023)
    """Those of them that each token goes through; 2 when null."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Every dropout in the model."""
    max_positions: int = Field(512, ge=8, le=MAX_POSITIONS)
    """The longest sequence that the model will ever take."""
    init: str | None = None
    """Start from this run, `transformers` folder or hub name, with its shape and tokenizer."""
    reset: bool = False
    """Take the shape and tokenizer of `init` or the teacher, but start from random weights."""
    window: int | None = Field(None, ge=1, le=MAX_POSITIONS)
    """The tokens that a local layer sees. When null, ModernBERT's see 128 and others have none."""
    global_every: int | None = Field(None, ge=1, le=MAX_LAYERS)
    """ModernBERT: every so many layers see all tokens, and the rest are local; 3 when null."""
    kv_heads: int | None = Field(None, ge=1, le=MAX_WIDTH)
    """Llama and its kin: heads of keys and values, which query heads share; `heads` when null."""
    head_size: int | None = Field(None, ge=1, le=MAX_WIDTH)
    """Llama, its kin and T5: a head's width; `hidden` over `heads` when null."""
    tied: bool | None = None
    """Llama, its kin and T5: the token table is the output projection too; true when null."""
    gated: bool | None = None
    """T5: the gated GELU of T5 1.1 and Flan-T5, in place of ReLU."""
    rope_base: float | None = Field(None, gt=1, le=1e12)
    """The base of rotary positions. When null: Llama 10,000, Qwen 1e6, ModernBERT 160,000."""
    rope_factor: float | None = Field(None, ge=1, le=1e6)
    """Llama and its kin: Llama 3's scaling, which stretches long wavelengths so many times."""
    rope_positions: int | None = Field(None, ge=8, le=MAX_POSITIONS)
    """The length that the model had before that scaling; 8,192 when null."""
    embedding: int | None = Field(None, ge=1, le=MAX_WIDTH)
    """ALBERT: the embeddings' width; 128 when null."""
    share: Literal["all", "attention", "ffn", "none"] | None = None
    """ALBERT: what all layers share: `all` (as when null), `attention`, `ffn` or `none`."""

    @field_validator("size", mode="before")
    @classmethod
    def _as_count(cls, value: Any) -> Any:
        if value in (None, "auto"):
            return value
        count, unit = _quantity(value, _COUNTS)
        if not 1e3 <= count * _COUNTS[unit] <= 1e12:
            raise ValueError("should be auto, or from 1k to 1000B parameters, as in 125M")
        return round(count * _COUNTS[unit])

    @model_validator(mode="after")
    def _heads_divide_hidden(self) -> Self:
        if self.init or self.size or self.family == "transformers" or ".py:" in self.family:
            return self  # those decide the shape
        if self.hidden % self.heads and not self.head_size:
            raise ValueError(
                f"model.hidden={self.hidden} must be a multiple of model.heads={self.heads}"
            )
        if self.heads % (self.kv_heads or 1):
            raise ValueError(
                f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}"
            )
        return self


class BenchmarkSettings(Settings):
    """A benchmark's file, and how its questions are posed."""

    file: str
    shots: int | None = Field(None, ge=0)
    """So many solved examples stand before each question."""
    shots_from: str | None = None
    template: str | None = None
    """The text of one question, with fields in braces."""
    preamble: str | None = None
    """The text before the first example."""

    @property
    def files(self) -> list[str]:
        return [self.file, *filter(None, [self.shots_from])]

    @property
    def remarks(self) -> dict[str, Any]:
        """What is recorded beside a score that is not the usual zero-shot one."""
        is_own = self.template is not None or self.preamble is not None
        return {k: v for k, v in {"shots": self.shots, "own_prompt": is_own}.items() if v}

    @model_serializer(mode="wrap")
    def _shortest(self, usual: Callable[[Self], dict[str, Any]]) -> str | dict[str, Any]:
        keys = {key: value for key, value in usual(self).items() if value is not None}
        return keys if len(keys) > 1 else self.file


class TrainSettings(Settings):
    steps: int = Field(300, ge=1, le=MAX_COUNT)
    """Optimizer steps. A recipe's are cut where they would repeat the text too often."""
    tokens: int | None = Field(None, ge=1, le=10**18)
    """In place of `steps`: train until the batches have had room for so many tokens."""
    epochs: float | None = Field(None, gt=0, le=MAX_COUNT)
    """In place of `steps`: train for so many passes over the corpus."""
    budget: str | None = None
    """In place of `steps`: a time on the run's workers, as in `10min` or `60h`, or FLOPs."""
    phases: list[PhaseSettings] = Field([])
    """From `from_step` on: `seq_len`, `batch_size`, `dropout`, `rope_base`, `input`, `weights`."""
    batch_size: int = Field(32, ge=1, le=MAX_BATCH)
    """Sequences in an optimizer step, over all workers."""
    ramp_steps: int = Field(0, ge=0, le=MAX_COUNT)
    """Steps over which the batch grows to `batch_size`, by equal amounts."""
    ramp_batch_size: int = Field(16, ge=1, le=MAX_BATCH)
    """The first batch of that ramp, and the least by which it grows."""
    micro_batch_size: int | None = Field(None, ge=1)
    """The most sequences in one worker's forward pass; chosen to fit its memory when null."""
    lr: float = Field(1e-3, ge=0)
    """The peak learning rate; chosen for a run that starts from trained weights."""
    warmup_steps: int = Field(20, ge=0, le=MAX_COUNT)
    """Steps over which the learning rate rises to its peak; chosen from the run's length."""
    decay: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the learning rate falls after the warm-up; `wsd` is steady at first, and then linear."""
    decay_share: float = Field(0.2, gt=0, le=1)
    """`wsd`: the share of the steps after the warm-up over which the rate falls."""
    decay_until: float = Field(1, gt=0, le=1)
    """The share of the steps after the warm-up at which the rate has fallen. It then stays."""
    final_lr_share: float = Field(0.1, ge=0, le=1)
    """The share of its peak to which the learning rate falls."""
    locality_share: float = Field(0, ge=0, le=1)
    """A new model attends to near tokens at first. That fades over this share of the steps."""
    softmax_stride: int = Field(1, ge=1, le=1024)
    """Pretraining's softmax takes the batch's targets, and one in so many of the other pieces."""
    matching_head: bool = False
    """A new BERT or ALBERT has a head that attends to equal tokens, which helps compare texts."""
    head_steps: int = Field(0, ge=0, le=MAX_COUNT)
    """Steps in which only the weights that `model.init` lacks learn; chosen if it has no head."""
    optimizer: Literal["adamw", "lamb", "muon"] = "adamw"
    """LAMB scales each matrix's Adam step to its norm. Muon orthogonalises the layers' steps."""
    muon_momentum: float = Field(0.95, ge=0, lt=1)
    """Muon's decay of the mean gradient."""
    muon_scale: float = Field(0.2, gt=0)
    """The root mean square of Muon's steps over the learning rate; AdamW's is about 0.2."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """Adam's decay of the mean gradient."""
    beta2: float = Field(0.98, ge=0, lt=1)
    """Adam's decay of the mean squared gradient."""
    eps: float = Field(1e-6, gt=0)
    """Added to Adam's denominator."""
    weight_decay: float = Field(0.01, ge=0)
    """Decoupled weight decay, on all but norms and biases."""
    balancing: float = Field(0.01, ge=0)
    """The weight of the loss that spreads each row's tokens evenly over a mixture's experts."""
    clip: float = Field(1.0, ge=0)
    """The greatest gradient norm; 0 does not clip."""
    max_spikes: int = Field(20, ge=0)
    """How often the run may go back to leave out a loss spike's batches; 0 for a task."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """`auto` is bf16 where the device has it, else fp16 on a GPU and fp32 on a CPU. `fp8` is
    bf16 with the layers' matrix products in FP8."""
    tf32: bool = False
    """In fp32 on a GPU, multiply matrices in TF32, which is faster and keeps three digits."""
    zero: int = Field(2, ge=0, le=3)
    """The ZeRO stage: 1 shards the optimizer, 2 also the gradients, 3 also the weights."""
    gather_within_node: bool = False
    """ZeRO 3: keep a second copy of the weights on each node, so that they cross the network only
    once a step."""
    offload: bool = False
    """Keep the optimizer and its state on the CPU, to save a GPU's memory."""
    compile: Literal["auto"] | bool = "auto"
    """Compile the blocks; `auto` does where that repays its time."""
    activation_checkpointing: bool = False
    """Compute each block again in the backward pass, to save memory."""
    recomputed_layers: int | None = Field(None, ge=1)
    """Do that for only so many of the first layers, which is faster; for all when null."""
    deterministic: bool = False
    """Use only repeatable kernels on a GPU. A CPU's always are."""
    checkpoint_every: int | None = Field(100, ge=1)
    """Steps between checkpoints; null leaves it to the minutes. The last step always has one."""
    checkpoint_minutes: float | None = Field(None, gt=0)
    """Also save when so many minutes have passed since the last checkpoint."""
    keep_checkpoints: int | None = Field(None, ge=1)
    """Keep only the newest so many, the milestones and each phase's best; all when null."""
    milestones: list[Annotated[int, Field(ge=1, le=MAX_COUNT)]] = Field([], max_length=100_000)
    """Steps that get a checkpoint which is never deleted."""
    eval_every: int = Field(100, ge=1)
    """Steps between evaluations; chosen so that there are ten. The last step always has one."""
    eval_examples: int = Field(512, ge=1, le=MAX_COUNT)
    """The size of the held-out sample, whose noise is fixed."""
    benchmarks: dict[str, BenchmarkSettings] = Field({})
    """Benchmarks to score with the held-out loss, as `{blimp: FILE, piqa: FILE}`. In place of its
    file, one may have `{file, shots, shots_from, template, preamble}`, as `eval` takes them."""
    keep_best: bool = False
    """Export the step whose evaluation was the best, and not the last; chosen unless for a task."""
    best_by: str | None = None
    """What ranks the evaluations: `loss` or a task's score. When null, the task's main score."""
    patience: int | None = Field(None, ge=1)
    """Stop after so many evaluations without a new best, and export the best."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(["tensorboard"])
    """Where the metrics go, beside `metrics.jsonl`."""
    stop_at: int | None = Field(None, ge=1)
    """Save a checkpoint and leave at this step. The schedule still spans `steps`."""

    _compile = field_validator("compile", mode="before")(auto_or_bool)

    @field_validator("milestones", "trackers", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return listed(value)

    _phases = field_validator("phases", mode="before")(parse_phases)

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _names_with_files(cls, value: Any) -> Any:
        if not isinstance(value, dict | None):
            raise ValueError("should give each name its file, as in train.benchmarks.piqa=FILE")
        value = value or {}
        found: dict[str, Any] = {}
        for path, given in sorted(value.items(), key=lambda item: "." in str(item[0])):
            name, dot, key = str(path).partition(".")  # as in `train.benchmarks.mmlu.shots=5`
            if value.get(name, "") is None:  # the benchmark is dropped
                continue
            keys = {key: given} if dot else given if isinstance(given, dict) else {"file": given}
            found[name] = found.get(name, {}) | keys
        for name, keys in found.items():
            if "file" not in keys or keys.keys() - BenchmarkSettings.model_fields.keys():
                others = ", ".join(list(BenchmarkSettings.model_fields)[1:])
                raise ValueError(f"should give {name} a file, and besides only {others}")
        return found

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        keys = [f"train.{key}" for key in ("tokens", "epochs", "budget") if getattr(self, key)]
        if len(keys) > 1:
            raise ValueError(f"{keys[0]} and {keys[1]} both stand for train.steps. Drop one.")
        return self

    @field_validator("budget", mode="before")
    @classmethod
    def _is_time_or_flops(cls, value: Any) -> Any:
        amount, unit = _quantity(value, _SECONDS)
        if value is not None and not (0 < amount < 1e9 if unit else 1e6 <= amount < 1e30):
            raise ValueError("should be a time, as in 90s, 10min, 60h or 2d, or FLOPs, as in 1e18")
        return value if value is None else str(value)

    @property
    def budget_seconds(self) -> float:
        """0 unless the budget is a time."""
        amount, unit = _quantity(self.budget, _SECONDS)
        return amount * _SECONDS[unit]

    @property
    def budget_amount(self) -> float:
        """Its seconds, or else its FLOPs."""
        return self.budget_seconds or _quantity(self.budget, _SECONDS)[0]

    @model_validator(mode="after")
    def _can_offload(self) -> Self:
        if self.offload and (not self.zero or self.optimizer == "lamb"):
            raise ValueError(
                "train.offload needs train.zero of 1 or more, and train.optimizer=adamw or muon"
            )
        return self

    @property
    def exports_best(self) -> bool:
        return bool(self.keep_best or self.patience or self.best_by)

    def evaluates_at(self, step: int) -> bool:
        return not step % self.eval_every or step == self.steps

    def saves_at(self, step: int) -> bool:
        every = self.checkpoint_every
        return step == self.last_step or step in self.milestones or bool(every and not step % every)

    @property
    def last_step(self) -> int:
        """Where this command stops."""
        return min(self.steps, self.stop_at or self.steps)


class DistillSettings(Settings):
    soft: float = Field(5, ge=0)
    """The weight of T²·KL(teacher ‖ student)."""
    hard: float = Field(2, ge=0)
    """The weight of the objective's or the task's own loss."""
    cosine: float = Field(1, ge=0)
    """The weight of the cosine distance of the two models' last states; 0 if they are causal."""
    hidden: float = Field(0, ge=0)
    """The weight of the squared distance between their normalised states, layer by layer."""
    relations: float = Field(0, ge=0)
    """The weight of the KL divergence of their last layers' query, key and value relations."""
    relation_heads: int = Field(48, ge=1, le=MAX_WIDTH)
    """The most parts into which queries, keys and values are cut for those relations."""
    temperature: float = Field(2, ge=0.1, le=100)
    """T, by which both models' logits are divided; 1 for a causal teacher."""
    stored_logits: bool = True
    """Compute a causal teacher's logits once and store them, unless a term needs its states."""
    positions: Literal["all", "targets"] = "all"
    """Where a masked model is compared with its teacher: at all tokens, or only the masked."""
    layers: Literal["spread", "lower", "important"] = "spread"
    """The teacher's layers that the student starts from; `important` for a causal teacher."""
    narrower: Literal["random", "pruned"] = "pruned"
    """A narrower student starts at random, or from the teacher's most important parts."""

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not (self.taught or self.hard):
            raise ValueError(
                "distill.soft, distill.hard and distill.cosine cannot all be 0, unless "
                "distill.hidden or distill.relations has a weight"
            )
        return self

    @property
    def compares_states(self) -> bool:
        return bool(self.cosine or self.hidden or self.relations)

    @property
    def taught(self) -> bool:
        return bool(self.soft or self.compares_states)


class ResumeSettings(Settings):
    step: int | None = Field(None, ge=1)
    """Go back to this step's checkpoint, and undo the overrides made from there on."""
    run: str | None = None
    """The run whose `step` a branch leaves. Naming it as RECIPE, with another `out`, sets this."""
    lr: float | None = Field(None, ge=0)
    """The next step's learning rate, from which it decays over the steps that are left."""
    skip: list[tuple[int, int]] = Field([])
    """Leave out the batches of these steps, as `210-230` or `210-230,400`."""

    @field_validator("skip", mode="before")
    @classmethod
    def _spans(cls, value: Any) -> Any:
        items = listed(value if isinstance(value, list | None) else str(value))
        matches = [re.fullmatch(r"(\d+)(?: *[-–] *(\d+))?", str(item)) for item in items]
        spans = sorted((int(match[1]), int(match[2] or match[1])) for match in matches if match)
        rising = all(a[1] < b[0] for a, b in pairwise([(0, 0), *spans]))
        if len(spans) < len(items) or not rising or any(first > last for first, last in spans):
            raise ValueError("should be steps from 1 that do not overlap, as in 210-230,400")
        return spans

    @model_validator(mode="after")
    def _branches_at_a_step(self) -> Self:
        if self.run and not self.step:
            raise ValueError("resume.run needs resume.step, the step at which the branch leaves it")
        return self
