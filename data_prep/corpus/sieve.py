"""Drops documents of a piece that is stored already, by a verdict on the whole corpus."""

from functools import lru_cache
from typing import Any

import numpy as np

from data_prep.corpus import clean_tokens
from data_prep.corpus.clean_tokens import TOKEN, WORD, CorpusStats
from data_prep.corpus.pieces import SAMPLES_PER_REASON, Document
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.steps import WorkDir
from data_prep.tokenizer.folder import load_pipeline

_OPENING_TOKENS = 500


class Sieve:
    def __init__(self, run: RunPaths, work: WorkDir, piece: str) -> None:
        self._run, self._work, self._url = run, work, f"{run.tokens}/{piece}"
        self.documents = clean_tokens.read_documents(run.tokens, piece)
        self._starts = clean_tokens.starts_of(self.documents)

    def store(self, verdicts: np.ndarray, reasons: dict[int, str]) -> dict[str, Any]:
        """Write the verdicts. Gives the `accounts` and `samples` of those that have `reasons`."""
        storage.write(f"{self._url}.copies", verdicts.tobytes())
        stats, samples = CorpusStats(), []
        for kind, reason in reasons.items():
            found = np.flatnonzero(verdicts == kind)
            for _, _, length, file in self.documents[found].tolist():
                stats.drop(file, reason, 1, length)
            samples += [self.opening(at).as_sample(reason) for at in found[:SAMPLES_PER_REASON]]
        return {"accounts": stats.rows(), "samples": samples}

    def opening(self, index: int) -> Document:
        """The start of a document's text."""
        _, line, length, file = self.documents[index].tolist()
        start = int(self._starts[index])
        end = start + min(length, _OPENING_TOKENS)
        tokens = np.frombuffer(storage.read(f"{self._url}.tokens", 4 * start, 4 * end), TOKEN)
        text = _pipeline(self._run.tokenizer, self._work).decode((tokens % WORD).tolist())
        return Document(file, line, text)


@lru_cache(1)  # lasts as long as a worker. The work folder is in its key since it names the inputs
def _pipeline(tokenizer: str, work: WorkDir) -> Any:
    return load_pipeline(tokenizer)
