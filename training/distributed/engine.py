"""The DeepSpeed engine. No other module touches its internals."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import deepspeed
import deepspeed.comm.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn

from training.architecture import matrices_in
from training.distributed.precision import DTYPES
from training.optim.factory import make_optimizer
from training.optim.matrices import Matrix, MatrixOptimizer
from training.perf.memory import BUCKET
from training.region import Region, Slice
from training.settings import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")


class Piece(NamedTuple):
    """The part of one flattened parameter that a worker updates."""

    name: str
    region: Region
    tensors: dict[str, Tensor]
    """Views of its fp32 `weight` and of each of the optimizer's moments."""


class Engine:
    """A model and its optimizer, spread over the workers."""

    def __init__(
        self,
        build: Callable[[], nn.Module],
        train: TrainSettings,
        precision: str,
        accumulation: int,
        device: torch.device,
        starts_frozen: bool = False,
    ) -> None:
        _skip_building_shm_op()
        deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
        config = _config(train, precision, accumulation, device)
        with deepspeed.zero.Init(config_dict_or_path=config) if train.zero == 3 else nullcontext():
            self.model = build()
        if train.zero < 3:
            self.model.to(device)
        self.device = device
        self.stage = train.zero
        self._clip = train.clip
        self._optimizer = make_optimizer(self.model, train, starts_frozen)
        self._group_of: dict[Tensor, int] = {}
        self._frozen = False
        for number, group in enumerate(self._optimizer.param_groups):
            self._group_of |= dict.fromkeys(group["params"], number)
            for parameter in group["params"] if group["late"] else ():
                # Zeros and not None, since ZeRO waits for every gradient.
                parameter.register_hook(lambda grad: grad * 0 if self._frozen else grad)
        self._engine, self._zero, *_ = deepspeed.initialize(
            model=self.model, optimizer=self._optimizer, config=config, dist_init_required=False
        )
        self._grad_scaler = self._engine.torch_autocast_z0_gradscaler  # fp16 at ZeRO 0 has one
        if not self.stage and dist.get_world_size() == 1:
            _skip_lone_all_reduce(self._engine)
        for flat in self._masters():  # so that there is something to load into
            step = torch.zeros((), device=flat.device)
            self._optimizer.state[flat] = {m: torch.zeros_like(flat) for m in MOMENTS}
            self._optimizer.state[flat]["step"] = step
        if isinstance(self._optimizer, MatrixOptimizer):
            self._optimizer.matrices = self._matrices()
            self._optimizer.device = device

    def _matrices(self) -> dict[Tensor, list[Matrix]]:
        """Where each matrix, or this worker's part of it, lies in the master tensors."""
        found = []
        for name, parameter in self.model.named_parameters():
            master, offset, start, count = self._locate(parameter)
            rows, *rest = getattr(parameter, "ds_shape", parameter.shape)
            shape = (rows // matrices_in(name), *rest)
            size = math.prod(shape)
            for first in range(0, size * matrices_in(name), size):
                low = max(first, start)
                high = max(low, min(first + size, start + count))
                span = slice(offset + low - start, offset + high - start)
                found.append((master, Matrix(shape, span, low - first, high - low < size)))
        lacking = torch.tensor([int(matrix.split) for _, matrix in found], device=self.device)
        dist.all_reduce(lacking, dist.ReduceOp.MIN)
        matrices: dict[Tensor, list[Matrix]] = {}
        for (master, matrix), split in zip(found, lacking.bool().tolist(), strict=True):
            matrices.setdefault(master, []).append(matrix._replace(split=split))
        return matrices

    def __call__(self, *arguments: Any) -> Tensor:
        return self._engine(*arguments)

    def update(self, losses: Iterable[Tensor], lr: float, frozen: bool = False) -> float:
        """One step down the sum of all workers' `losses`, one for each micro-batch.

        Returns the gradient's norm. If that is not finite, no worker took the step. In a step
        that is `frozen`, only a new source encoder and what it feeds are updated.
        """
        self._frozen = frozen
        for group in self._optimizer.param_groups:
            group["lr"] = 0.0 if frozen and group["late"] else lr
        norm = math.nan
        for loss in losses:
            # DeepSpeed takes the mean over workers.
            self._engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)
            if not self.stage and self._engine.is_gradient_accumulation_boundary():
                norm = self._clip_unsharded()
            self._engine.step()
        if self.stage and not self._zero.overflow:
            norm = float(self._engine.get_global_grad_norm())
        return norm

    def _clip_unsharded(self) -> float:
        """At ZeRO 0, DeepSpeed neither reports the norm nor skips a broken step."""
        if self._grad_scaler:
            self._grad_scaler.unscale_(self._optimizer)
        grads = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = float(_norm(grads))
        if not math.isfinite(norm):
            self.model.zero_grad()
        elif 0 < self._clip < norm:
            torch._foreach_mul_(grads, self._clip / (norm + 1e-6))
        return norm

    def _masters(self) -> list[Tensor]:
        """The fp32 tensors that the optimizer updates."""
        if self.stage == 3:
            return self._zero.fp32_partitioned_groups_flat
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def pieces(self) -> Iterator[Piece]:
        """The parts of the parameters that this worker updates: at ZeRO 0, all of them whole."""
        for name, parameter in self.model.named_parameters():
            master, offset, start, count = self._locate(parameter)
            if count > 0:
                state = self._optimizer.state[master]
                tensors = {"weight": master.detach()} | {m: state[m] for m in MOMENTS}
                views = {k: t.view(-1)[offset : offset + count] for k, t in tensors.items()}
                whole = Slice.whole(getattr(parameter, "ds_numel", parameter.numel()))
                yield Piece(name, Region(whole, start, count), views)

    def pieces_to_save(self) -> Iterator[Piece]:
        """This worker's part of a checkpoint. Each value is in exactly one worker's part."""
        if self.stage:
            yield from self.pieces()
            return
        rank, workers = dist.get_rank(), dist.get_world_size()
        for name, region, tensors in self.pieces():  # all hold the same, so each writes a part
            low, high = region.size * rank // workers, region.size * (rank + 1) // workers
            if low < high:
                part = Region(region.slice, region.start + low, high - low)
                yield Piece(name, part, {kind: t[low:high] for kind, t in tensors.items()})

    def _locate(self, p: Any) -> tuple[Tensor, int, int, int]:
        """A piece's master tensor, its offset there, its offset in the parameter, and its size."""
        if self.stage == 0:
            return p, 0, 0, p.numel()
        if self.stage == 3:
            group, offset, count = self._zero.grad_position[self._zero.get_param_id(p)]
            start = dist.get_rank() * count
            return self._masters()[group], offset, start, min(count, p.ds_numel - start)
        master = self._zero.single_partition_of_fp32_groups[self._group_of[p]]
        mapping = p._hp_mapping
        if mapping is None:
            return master, 0, 0, 0
        there, here = mapping.hp_fragment_address, mapping.lp_fragment_address
        return master, there.start, here.start, here.numel

    def publish(self) -> None:
        """Give the model the weights that were written into the pieces."""
        if self.stage == 3:
            self._zero._partition_all_parameters()
            for group in range(len(self._masters())):
                self._zero._reassign_or_swap_out_partitioned_parameters(group)
        elif self.stage:
            self._zero.update_lp_params()

    @property
    def counters(self) -> dict[str, Any]:
        """The count of updates and the loss scale, for a checkpoint's index."""
        updates = max(int(self._optimizer.state[master]["step"]) for master in self._masters())
        if self._grad_scaler:
            scale = self._grad_scaler.get_scale()
            good = self._grad_scaler.state_dict()["_growth_tracker"]
        elif self._engine.fp16_enabled():
            scaler = self._zero.loss_scaler
            scale = scaler.cur_scale
            good = scaler.cur_iter - scaler.last_overflow_iter - 1
        else:
            return {"updates": updates}
        return {"updates": updates, "loss_scale": scale, "good_steps": good}

    @counters.setter
    def counters(self, counters: dict[str, Any]) -> None:
        for master in self._masters():
            self._optimizer.state[master]["step"].fill_(counters["updates"])
        if "loss_scale" not in counters:
            return
        scale, good = counters["loss_scale"], counters["good_steps"]
        if self._grad_scaler:
            tracker = good % self._grad_scaler.get_growth_interval()
            state = self._grad_scaler.state_dict() | {"scale": scale, "_growth_tracker": tracker}
            self._grad_scaler.load_state_dict(state)
        elif self._engine.fp16_enabled():
            scaler = self._zero.loss_scaler
            scaler.cur_scale = scale
            scaler.cur_iter = good
            scaler.last_overflow_iter = -1


def _skip_building_shm_op() -> None:
    """Patch DeepSpeed: on a CPU it would spend 40 s building an op that only inference uses."""
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]


def _skip_lone_all_reduce(engine: Any) -> None:
    """Patch DeepSpeed: at ZeRO 0 it would copy every gradient twice, even with one worker."""
    engine.enable_backward_allreduce = False


def _norm(grads: list[Tensor]) -> Tensor:
    if grads[0].is_cpu:  # its norm kernel adds one value after another, and loses digits
        return torch.stack([g.view(-1).dot(g.view(-1)) for g in grads]).sum().sqrt()
    return torch.nn.utils.get_total_norm(grads)


def _config(
    train: TrainSettings, precision: str, accumulation: int, device: torch.device
) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,  # only DeepSpeed's own statistics use it
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": train.clip if train.zero else 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": train.zero,
            "overlap_comm": device.type == "cuda",
            "reduce_bucket_size": BUCKET[device.type],
            "memory_efficient_linear": False,
            "stage3_param_persistence_threshold": 0,
        },
    }
    if train.offload:  # PyTorch's fused AdamW serves there too, and needs no compiler
        config["zero_force_ds_cpu_optimizer"] = False
        offload = {"device": "cpu", "pin_memory": device.type == "cuda"}
        config["zero_optimization"]["offload_optimizer"] = offload
    if precision == "fp32":
        return config
    if not train.zero:
        # Its own half precision takes a stray optimizer step at ZeRO 0; autocast is wrong above it.
        return config | {"torch_autocast": {"enabled": True, "dtype": str(DTYPES[precision])}}
    if train.zero > 1:  # at ZeRO 1, this would select another optimizer
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if precision == "bf16":
        return config | {"bf16": {"enabled": True, "check_grad_overflow": True}}
    return config | {"fp16": {"enabled": True, "hysteresis": 1}}
