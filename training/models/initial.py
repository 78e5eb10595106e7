"""A new model's weights: a function of the seed and each weight's name."""

import math

import numpy as np

from data_prep import seeds
from training.architecture import Architecture, is_norm_or_bias
from training.job import TrainJob
from training.region import Region

STD = 0.02


def initial_weight(arch: Architecture, name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if is_norm_or_bias(name):
        return np.full(shape, name.endswith("weight"), np.float32)
    std = STD
    if arch.pre_norm and name.endswith("_out_weight"):
        # Nothing normalises the residual path, so what is added to it shrinks with the depth.
        std /= math.sqrt(2 * arch.decoder_layers)
    weight = seeds.generator(seed, "weight", name).standard_normal(shape, np.float32)
    weight *= std
    return weight


def initial_values(job: TrainJob, name: str, region: Region) -> np.ndarray:
    """One region of a new weight."""
    whole = initial_weight(job.arch, name, job.arch.shapes()[name], job.seed).ravel()
    return np.concatenate([whole[part.start : part.stop] for part in region.ranges()])
