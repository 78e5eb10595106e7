"""A new model's weights: a function of the seed and each weight's name."""

import math

import numpy as np
import torch

from data_prep import seeds
from training.architecture import Architecture, is_norm_or_bias
from training.job import TrainJob
from training.region import Region

STD = 0.02
_CHUNK = 1 << 16


def initial_weight(arch: Architecture, name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """A whole weight, as editions 1 and 2 draw it."""
    if is_norm_or_bias(name):
        return np.full(shape, name.endswith("weight"), np.float32)
    weight = seeds.generator(seed, "weight", name).standard_normal(shape, np.float32)
    weight *= _deviation(arch, name)
    return weight


def initial_values(job: TrainJob, name: str, region: Region) -> np.ndarray:
    """One region of a new weight. From edition 3 on, nothing outside it is drawn."""
    if is_norm_or_bias(name):
        return initial_weight(job.arch, name, (region.size,), job.seed)
    if job.edition < 3:
        whole = initial_weight(job.arch, name, job.arch.shapes()[name], job.seed).ravel()
        return np.concatenate([whole[part.start : part.stop] for part in region.ranges()])
    bits = seeds.generator(job.seed, "weight", name).bit_generator
    assert isinstance(bits, np.random.PCG64)
    deviation = _deviation(job.arch, name)
    values = []
    position = 0
    for part in region.ranges():
        bits.advance(part.start - position)
        position = part.stop
        for start in range(part.start, part.stop, _CHUNK):
            drawn = _normal(bits.random_raw(min(_CHUNK, part.stop - start)))
            values.append((drawn * deviation).astype(np.float32))
    return np.concatenate(values)


def _normal(bits: np.ndarray) -> np.ndarray:
    """One normal value for each 64 bits. NumPy's own takes a varying number, and cannot skip."""
    uniform = ((bits >> 12) + 0.5) / (1 << 52)
    return torch.special.ndtri(torch.from_numpy(uniform)).numpy()


def _deviation(arch: Architecture, name: str) -> float:
    if arch.pre_norm and name.endswith("_out_weight"):
        # Nothing normalises the residual path, so what is added to it shrinks with the depth.
        return STD / math.sqrt(2 * (arch.decoder_layers or arch.encoder_layers))
    return STD
