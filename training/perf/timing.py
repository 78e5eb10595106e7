"""Estimates of a training step: its arithmetic, its traffic and its seconds. They need no torch."""

from functools import lru_cache
from typing import NamedTuple

from data_prep.objectives.base import Objective
from training.job.train_job import Teacher
from training.model import ends
from training.model.architecture import Architecture
from training.parallel.split import Layout, Split
from training.perf.devices import Device
from training.perf.memory import Worker

_HALF_SPEED_WIDTH = 700
"""At this width, a GPU spends as long on norms, activations and the like as on its products."""
_FP8_SPEEDUP = 1.7
_FP8_WIDTH = 1000
"""At this width, converting to FP8 takes as long as the products would in bf16."""
_LAYER_HOST_S = 1e-3
"""The host's time to launch one layer's two passes, below which no layer can go."""
_LAYER_CPU_S = 5e-3
"""What a layer's two passes take on a CPU, however few the tokens."""
_HOP_S = 2e-6
"""A collective's latency for each worker in its ring."""
_LINK_SHARE = 0.9
_OVERLAP_COST = 0.1
"""Traffic that is hidden behind arithmetic still slows it by this share of its own time."""
_UPDATED_PER_S = {False: 5e10, True: 5e8}
"""Values that the optimizer updates, on a GPU and when offloaded."""
_HOST_BYTES_PER_S = 20e9
_FLOPS_PER_BYTE = 240
"""A GPU's products do so much while its memory moves one byte."""


def step_seconds(worker: Worker, split: Split, device: Device, network: float) -> float:
    """`network` is the Gbit/s between nodes, for each worker."""
    layout = worker.layout
    link, card = device.link * 1e9 / 8, network * _LINK_SHARE * 1e9 / 8
    # Each collective carries about as much as is prefetched at once.
    carried = worker.weight_width * min(worker.prefetched, worker.parameters)

    def seconds_per_byte(ring: Layout) -> float:
        across = link
        if ring.holders_in_node < ring.holders:  # it enters a node once, over all their cards
            across = min(link, ring.holders_in_node * card)
        return 1 / across + (ring.holders - 1) / carried * _HOP_S

    per_byte = seconds_per_byte(layout)
    expert_cost = seconds_per_byte(layout.of_experts) / per_byte
    forward, backward = _arithmetic(worker, split.size, device)
    total = 0.0
    for span, size in layer_traffic(worker, split.size):
        speed = link if span <= layout.node_size else min(link, card)
        total += split.accumulation * size / speed
    for count, sent in replica_traffic(worker, split, expert_cost):
        in_node = sent.within_node / link / 2
        for computing, size in (forward, sent.forward), (backward, sent.backward):
            total += count * _together(computing, size * per_byte + in_node, worker)
    return total + _update(worker, split, device)


def _together(computing: float, sending: float, worker: Worker) -> float:
    """The time of one pass. Nothing hides the traffic of the weights outside the layers."""
    if worker.device == "cpu" or not worker.stage:
        return computing + sending
    exposed = sending * worker.sizes.outer / worker.parameters
    sending -= exposed
    return exposed + max(computing, sending) + _OVERLAP_COST * min(computing, sending)


def _arithmetic(worker: Worker, rows: int, device: Device) -> tuple[float, float]:
    """The seconds of one micro-batch's forward pass, and of its backward pass."""
    arch, parts = worker.arch, worker.layout.parallel.tensor
    seconds = rows * worker.stretch * computed_flops(worker) / parts / _speed(worker, device)
    if worker.device != "cpu":
        # Tensor parallelism splits about half of the work beside the products.
        narrowness = (1 + parts) / 2 / arch.hidden
        factor = 1 + _HALF_SPEED_WIDTH * narrowness
        if worker.precision == "fp8":
            factor += _fp8_share(worker) * (1 / _FP8_SPEEDUP - 1 + _FP8_WIDTH * narrowness)
        seconds *= factor
        seconds += rows * worker.stretch * _sorting_flops(worker) / _speed(worker, device)
        seconds = max(seconds, _LAYER_HOST_S * worker.layers)
    else:
        seconds += _LAYER_CPU_S * worker.layers
    # A recomputed layer adds its forward pass, perhaps less its last projection.
    layer = 2 * (arch.query_width + arch.key_width) + (3 if arch.gated else 2) * arch.ffn
    share = (1 if worker.recomputes_last_projection else 1 - arch.ffn / layer) / 3
    again = share * worker.recomputed_layers / worker.layers
    return seconds / 3, seconds * (2 / 3 + again)


def _sorting_flops(worker: Worker) -> float:
    """A token's moves to its experts and back, as the arithmetic that would take as long.

    Spread experts also run a second time, unless their whole layer does.
    """
    arch, (parts, _, spread) = worker.arch, worker.layout.parallel
    moved = 2 * worker.expert_rows * (2 * arch.hidden + 8 * arch.ffn / parts) * _FLOPS_PER_BYTE
    again = moved / 3 + 6 * arch.hidden * arch.active_ffn / parts if spread > 1 else 0
    return moved * worker.layers + again * (worker.layers - worker.recomputed_layers)


def _fp8_share(worker: Worker) -> float:
    """That of the layers' projections in all arithmetic: what takes no keys and no targets."""
    arch, predicted = worker.arch, worker.objective.predicted
    return (_flops(arch, 0, predicted) - ends.flops(arch, predicted)) / computed_flops(worker)


def _speed(worker: Worker, device: Device) -> float:
    speed = device.flops * device.utilisation
    if worker.precision == "fp32" and worker.device != "cpu":
        return speed / (2 if worker.train.tf32 else 15)
    return speed


def _update(worker: Worker, split: Split, device: Device) -> float:
    values = worker.updated
    is_offloaded = worker.train.offload and worker.device != "cpu"
    seconds = values / _UPDATED_PER_S[is_offloaded or worker.device == "cpu"]
    if is_offloaded:  # each micro-batch's gradients are added to those on the host
        seconds += 8 * values * split.accumulation / _HOST_BYTES_PER_S
    if worker.train.optimizer == "muon":
        seconds += _muon_flops(worker) / _speed(worker, device)
    return seconds


def _muon_flops(worker: Worker) -> float:
    """Those of the busiest owner, with five Newton-Schulz steps on each Gram matrix."""
    each = []
    for weight in worker.arch.weights.values():
        if weight.optimizer == "matrix":
            short, long = sorted(weight.matrix_shape)
            flops = weight.stacked * short**2 * (8 * long + 28 * short)
            parts = worker.layout.parallel.expert if weight.experts else 1
            each += [flops / parts] * parts
    return max(sum(each) / worker.layout.workers, *each, 0)


class Passes(NamedTuple):
    """What one micro-batch sends to the workers that hold the same weights."""

    forward: float
    backward: float
    within_node: float = 0
    """Weights that are gathered from the node's own copy, in either pass."""


def _passes(worker: Worker, is_first: bool, is_last: bool, expert_cost: float) -> Passes:
    layout, experts, sizes = worker.layout, worker.layout.of_experts, worker.sizes

    def in_rings(values: int, ring: int, expert_ring: int, cost: float) -> float:
        """Of these values, which include the experts', a ring sends all but a worker's share."""
        return (values - sizes.experts) * (1 - 1 / ring) + cost * sizes.experts * (
            1 - 1 / expert_ring
        )

    rings = layout.holders, experts.holders, expert_cost
    values = in_rings(worker.parameters, *rings)
    if not worker.stage:
        return Passes(0, 8 * values if is_last else 0)
    reduced = 4 * values if is_last or worker.stage > 1 else 0
    weights = worker.weight_width * values if is_first else 0
    if worker.stage < 3:
        return Passes(weights, reduced)
    # The last layers' weights stay for the backward pass, which would prefetch them at once.
    again = 1 - worker.prefetched / max(sizes.freed, worker.prefetched)
    if not worker.gathers_in_node:
        freed = worker.weight_width * in_rings(sizes.freed, *rings)
        return Passes(weights or freed, again * freed + reduced)
    in_node = in_rings(sizes.freed, layout.holders_in_node, experts.holders_in_node, 1)
    return Passes(weights, reduced, worker.weight_width * in_node * (again + (not is_first)))


def replica_traffic(
    worker: Worker, split: Split, expert_cost: float = 1
) -> list[tuple[int, Passes]]:
    """How many of a step's micro-batches send what: the first, those between, and the last.

    A byte of experts counts as `expert_cost`, since their holders have fewer cards in a node.
    """
    kinds = [(1, True, False), (split.accumulation - 2, False, False), (1, False, True)]
    kinds = [(1, True, True)] if split.accumulation == 1 else kinds
    return [(count, _passes(worker, first, last, expert_cost)) for count, first, last in kinds]


def layer_traffic(worker: Worker, rows: int) -> list[tuple[int, float]]:
    """For each axis: the consecutive workers that it spans, and what one micro-batch sends."""
    arch, layers, (tensor, context, expert) = worker.arch, worker.layers, worker.layout.parallel
    sublayers = 2 * layers + (arch.decoder_layers if arch.encoder_layers else 0)
    again = (
        sublayers / layers - (not worker.recomputes_last_projection)
    ) * worker.recomputed_layers
    sums = 2 * sublayers + again + len(arch.stacks) + 1
    passes = 2 * layers + worker.recomputed_layers
    unit = rows * worker.stretch * (4 if worker.precision == "fp32" else 2)
    return [
        (tensor, unit * sums * arch.hidden * 2 * (tensor - 1) / tensor),
        (tensor * context, unit * passes * worker.attended_width * (context - 1) / context),
        (tensor * expert, unit * passes * 2 * arch.hidden * (expert - 1)),
    ]


def bytes_sent(worker: Worker, split: Split) -> int:
    """What a worker sends in a step, with ring collectives."""
    total = split.accumulation * sum(size for _, size in layer_traffic(worker, split.size))
    for count, sent in replica_traffic(worker, split):
        total += count * sum(sent)
    if worker.train.optimizer == "muon" and worker.layout.workers > 1:
        total += (
            8 * worker.unspread.sizes.matrices / worker.layout.holders
        )  # to each owner, and back
    return int(total)


def flops_per_token(
    arch: Architecture, objective: Objective, seq_len: int, teacher: Teacher | None = None
) -> float:
    """FLOPs of both passes. A teacher adds its forward pass."""
    predicted = 1 if arch.head else objective.predicted
    if not (teacher and teacher.runs):
        return _flops(arch, seq_len, predicted)
    predicted = 1 if arch.masked_head and teacher.settings.positions == "all" else predicted
    return _flops(arch, seq_len, predicted) + _flops(teacher.arch, seq_len, predicted) / 3


def computed_flops(worker: Worker) -> float:
    """`flops_per_token`, less what a sampled softmax leaves out."""
    arch, objective, stride = worker.arch, worker.objective, worker.train.softmax_stride
    flops = flops_per_token(arch, objective, worker.seq_len, worker.teacher)
    if arch.head or worker.teacher:
        return flops
    targets = worker.train.batch_size * worker.seq_len * objective.predicted
    others = max(0, arch.vocab_size - targets**0.88)  # about so many of the targets are distinct
    saved = others * (1 - 1 / stride)
    return flops - 6 * objective.predicted * (arch.embedding or arch.hidden) * saved


def model_flops(worker: Worker, span: float) -> float:
    """Those of a token, as MFU counts them, if its document in the row has `span` tokens.

    As in PaLM's formula, causal attention counts in full and recomputing does not count. Keys in
    other documents or beyond a window are no work.
    """
    arch = worker.arch
    layers = [number for count in arch.stacks.values() for number in range(count)]
    keys = [min(span, arch.window or span) if arch.is_local(n) else span for n in layers]
    return computed_flops(worker) - 12 * arch.query_width * sum(worker.seq_len - n for n in keys)


@lru_cache(32)
def _flops(arch: Architecture, seq_len: int, predicted: float) -> float:
    return arch.flops(seq_len, predicted)
