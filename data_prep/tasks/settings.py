"""The recipe keys of a task."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from data_prep.settings import Settings, listed


class TaskSettings(Settings):
    name: str | None = None
    """Fine-tune `model.init` for this task, such as `classify`, and do not pretrain."""
    epochs: float | None = Field(None, gt=0, exclude=True)
    """Sets `train.steps` to so many passes; if neither is given, 3, and 2 for `chat`."""
    kind: Literal["auto", "single", "multi", "regression"] = "auto"
    """`classify`: `auto` takes lists for several labels at once, and fractions for a number."""
    labels: list[str] = Field([])
    """All labels in order, which also names a file's numbers from 0; else the file's own."""
    answers: Literal["auto", "key", "letter", "from_0", "from_1", "text"] = "auto"
    """`choice`: how the file names the right option; `auto` takes the way that fits all of it."""
    references: bool | None = None
    """Whether a list of target texts holds several references, or else the sentences of one."""
    unanswerable: bool | None = None
    """`qa`: whether the model may answer with nothing; when null, if it was trained to."""
    stride: int = Field(128, ge=0)
    """`qa`, `tag`: the tokens that neighbouring windows share, and at most half of a window."""
    answer_len: int = Field(30, ge=1)
    """`qa`: the most tokens of a predicted answer."""
    target_len: int = Field(128, ge=3)
    """The most tokens of a summary or translation; for GPT, at most half of `data.seq_len`."""
    beams: int | None = Field(None, ge=1)
    """The beams of the search; when null, 4 for BART and MASS, and 1 for GPT."""
    no_repeat: int | None = Field(None, ge=0)
    """Write no run of so many tokens twice; when null, 3 for BART's and MASS's summaries."""
    source_layers: int | None = Field(None, ge=0)
    """`translate`: the layers of a new source encoder; when null, 2 for BART and none for MASS."""
    source_vocab_size: int = Field(8000, ge=300)
    """The most pieces of that encoder's own vocabulary."""
    frozen_share: float = Field(0.5, ge=0, le=1)
    """The share of the steps that train only that encoder, the positions and the first QKV."""
    unlikelihood: float = Field(0, ge=0)
    """`chat`: the weight of a loss on repeating recent tokens wrongly; chosen for a small model."""
    languages: list[Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]] = Field([])
    """`translate`: the source's code and the target's, which name fields, and MASS's tags."""

    _lists = field_validator("labels", "languages", mode="before")(listed)

    def longest_target(self, seq_len: int, one_stack: bool) -> int:
        """With `one_stack`, the source and the target share a sequence."""
        return min(self.target_len, seq_len // 2 if one_stack else seq_len)

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str]) -> list[str]:
        if len(set(labels)) < len(labels):
            raise ValueError("should name each label once")
        return labels

    @field_validator("languages")
    @classmethod
    def _two(cls, languages: list[str]) -> list[str]:
        if len(languages) not in (0, 2):
            raise ValueError("should be two codes, as in de,en")
        return languages
