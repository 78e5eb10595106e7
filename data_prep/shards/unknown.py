"""How much of a corpus its tokenizer does not know."""

from itertools import islice

import numpy as np

from data_prep.shards.manifest import Manifest
from data_prep.shards.tars import read_block

_SAMPLED_BLOCKS = 32


def unknown_share(manifest: Manifest, folder: str) -> float:
    """The share of unknown tokens in the first training rows, which are a random sample."""
    vocabulary = manifest.vocabulary
    if vocabulary.unk in (None, vocabulary.eos):  # GPT-2 names one token for both
        return 0
    blocks = ((shard, block) for shard in manifest.train[0] for block in range(shard.blocks))
    rows = (row for at in islice(blocks, _SAMPLED_BLOCKS) for row in read_block(folder, *at))
    tokens = np.concatenate([row["original"] for row in rows])
    unknown = int((tokens == vocabulary.unk).sum())
    return unknown / max(1, unknown + int(vocabulary.is_plain[tokens].sum()))
