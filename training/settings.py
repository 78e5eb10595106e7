"""The recipe keys that training reads."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from data_prep.settings import Settings


class ModelSettings(Settings):
    family: str
    """The kind of model, which also sets the objective."""
    layers: int = Field(2, ge=1)
    """Layers in each stack."""
    hidden: int = Field(128, ge=2)
    """The width of the hidden states."""
    heads: int = Field(4, ge=1)
    """Attention heads."""
    ffn: int | None = Field(None, ge=1)
    """The feed-forward layer's width; four times `hidden` when null."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Every dropout in the model."""
    max_positions: int = Field(512, ge=8)
    """The longest sequence that the model will ever take."""
    init: str | None = None
    """Start from this run, `transformers` folder or hub name, with its shape and tokenizer."""
    window: int | None = Field(None, ge=1)
    """GPT-3: every second layer sees only so many tokens; all layers are dense when null."""
    embedding: int | None = Field(None, ge=1)
    """ALBERT: the embeddings' width; 128 when null."""
    share: Literal["all", "attention", "ffn", "none"] | None = None
    """ALBERT: what all layers share: `all` (as when null), `attention`, `ffn` or `none`."""

    @model_validator(mode="after")
    def _heads_divide_hidden(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError(
                f"model.hidden={self.hidden} must be a multiple of model.heads={self.heads}"
            )
        return self


class TrainSettings(Settings):
    steps: int = Field(300, ge=1)
    """Optimizer steps."""
    batch_size: int = Field(32, ge=1)
    """Sequences in an optimizer step, over all workers."""
    micro_batch_size: int | None = Field(None, ge=1)
    """The most sequences in one worker's forward pass; chosen to fit its memory when null."""
    lr: float = Field(1e-3, ge=0)
    """The peak learning rate."""
    warmup_steps: int = Field(20, ge=0)
    """Steps over which the learning rate rises to its peak."""
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    final_lr_share: float = Field(0.1, ge=0, le=1)
    """The share of its peak to which the learning rate falls."""
    optimizer: Literal["adamw", "lamb"] = "adamw"
    """LAMB scales each matrix's Adam step to the matrix's own norm."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """Adam's decay of the mean gradient."""
    beta2: float = Field(0.98, ge=0, lt=1)
    """Adam's decay of the mean squared gradient."""
    eps: float = Field(1e-6, gt=0)
    """Added to Adam's denominator."""
    weight_decay: float = Field(0.01, ge=0)
    """Decoupled weight decay, on all but norms and biases."""
    clip: float = Field(1.0, ge=0)
    """The greatest gradient norm; 0 does not clip."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the device has it, else fp16 on a GPU and fp32 on a CPU."""
    zero: int = Field(2, ge=0, le=3)
    """The ZeRO stage: 1 shards the optimizer, 2 also the gradients, 3 also the weights."""
    compile: Literal["auto"] | bool = "auto"
    """Compile the blocks; `auto` does where that repays its time."""
    activation_checkpointing: bool = False
    """Compute each block again in the backward pass, to save memory."""
    deterministic: bool = False
    """Use only repeatable kernels on a GPU. A CPU's always are."""
    checkpoint_every: int = Field(100, ge=1)
    """Steps between checkpoints. The last step always has one."""
    keep_checkpoints: int | None = Field(None, ge=2)
    """Keep only the newest so many; all when null."""
    eval_every: int = Field(100, ge=1)
    """Steps between measurements of the held-out loss. The last step always has one."""
    eval_examples: int = Field(512, ge=1)
    """The size of the held-out sample, whose noise is fixed."""
    stop_at: int | None = Field(None, ge=1)
    """Save a checkpoint and leave at this step. The schedule still spans `steps`."""

    @field_validator("compile", mode="before")
    @classmethod
    def _one_complaint(cls, value: Any) -> Any:
        if str(value).lower() not in ("auto", "true", "false"):
            raise ValueError("should be auto, true or false")
        return value

    @property
    def last_step(self) -> int:
        """Where this command stops."""
        return min(self.steps, self.stop_at or self.steps)
