"""What a worker does differently on a GPU, checked without one."""

from unittest import mock

import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

from tests.training.pool import run_loop
from training.kernels import dropout
from training.parallel.tensor import ALONE, TensorGroup


def is_deterministic_in(context, device, jobs):
    return [
        run_loop(context, device, job) and torch.are_deterministic_algorithms_enabled()
        for job in jobs
    ]


def test_each_run_sets_determinism_for_itself(new_run, pool):
    jobs = [new_run("gpt2", steps=1, deterministic=each).job for each in (True, False)]
    assert pool(1).call(is_deterministic_in, jobs) == [[True, False]]


class Draws(TorchDispatchMode):
    """Records the seed of each mask that is drawn on `meta`: its own, or else the device's."""

    def __init__(self, device_seed):
        super().__init__()
        self.seeds, self._device_seed = [], device_seed

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() == "lacuna::shared_keep":
            self.seeds.append(int(args[0]))
        elif "bernoulli" in op.name() or "dropout" in op.name():
            self.seeds.append(self._device_seed)
        return op(*args, **kwargs or {})


def test_a_split_model_s_workers_share_only_the_masks_of_what_they_share():
    x, found = torch.empty(2, 8, device="meta"), []
    for group in TensorGroup(0, 2), TensorGroup(1, 2), ALONE:
        with mock.patch("torch.cuda.manual_seed") as seed_device:
            dropout.seed_dropout(5, group)
        with Draws(seed_device.call_args.args[0] if seed_device.called else 5) as draws:
            dropout.dropout(x, 0.1, group)  # neurons, which draw as attention's kernels do
            dropout.dropout(x, 0.1)
            dropout.dropout_add(x, x, 0.1)
        found.append(draws.seeds)
    first, second, alone = found
    assert first[1:] == second[1:] and len({*first, *second}) == 4
    assert alone == [5, 5, 5]


def test_a_shared_mask_follows_its_seed():
    draw = torch.ops.lacuna.shared_keep
    a, b, c = (draw(torch.tensor(seed), [100, 100], 0.1, torch.device("cpu")) for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c)
    assert a.float().mean() == approx(0.9, abs=0.01)
