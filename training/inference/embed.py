"""A model's vector for each text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import normalizers

from data_prep.tasks import layout
from data_prep.tasks.fields import Example
from data_prep.tasks.head import EMBED
from data_prep.tasks.settings import TaskSettings
from data_prep.tokenizer import folder as tokenizers
from training.export.importing import read_embedder
from training.export.locate import located
from training.inference.encoding import encoder_for
from training.inference.load import check_length, load_model
from training.inference.predict import Predictor, Progress, computation
from training.inference.spread import OnModel, Spread

_USUAL_LENGTH = 512


@dataclass(frozen=True)
class TextEmbedder:
    predictor: Predictor
    normalizes: bool

    @classmethod
    def load(cls, name: str, seq_len: int | None, spread: Spread = map) -> "TextEmbedder":
        """It pools as sentence-transformers would: by the model's files, or else by the mean."""
        family, arch, own = read_embedder(name)
        assert arch.head
        seq_len = seq_len or min(own.length or _USUAL_LENGTH, arch.positions)
        check_length(seq_len, arch)
        tokenizer = layout.unchanged(tokenizers.from_path(located(name)))
        if own.lower_case:
            steps = filter(None, [normalizers.Lowercase(), tokenizer.pipeline.normalizer])
            tokenizer.pipeline.normalizer = normalizers.Sequence(list(steps))
        settings = TaskSettings.model_validate({"name": EMBED})
        encoder = encoder_for(arch, tokenizer, None, settings, seq_len)
        compute = OnModel(load_model(name, family, arch), computation(arch, encoder, None))
        predictor = Predictor(arch, arch.head, tokenizer, encoder, None, compute, spread)
        return cls(predictor, own.normalizes)

    def vectors(
        self, examples: Sequence[Example], progress: Progress = lambda *_: None
    ) -> np.ndarray:
        """[examples, hidden], in float32."""
        rows = [part.row for part in self.predictor.encoder.parts(examples, None)]
        none = np.zeros((0, self.predictor.arch.hidden), np.float32)
        vectors = np.concatenate([none, *self.predictor.outputs(rows, progress)])
        if self.normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors
