"""The DeepSpeed engine. Only this module and `zero` touch its internals."""

import math
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import deepspeed
import deepspeed.comm.torch
import torch
import torch.distributed as dist
from torch import Tensor

from training.distributed import zero
from training.distributed.precision import DTYPES
from training.model.base import Model
from training.optim import new_rows
from training.optim.factory import make_optimizer
from training.optim.matrices import Located, MatrixOptimizer
from training.parallel.mesh import Holders, Mesh
from training.parallel.region import Region
from training.parallel.tokens import UNSHARED
from training.perf.memory import BUCKET, Worker

_UNLIMITED = 1 << 62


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
        build: Callable[[], Model],
        worker: Worker,
        mesh: Mesh,
        device: torch.device,
        frozen_at_first: Container[str],
    ) -> None:
        _skip_building_shm_op()
        deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
        train = worker.train
        self.device, self.stage = device, worker.stage
        self._mesh, self._clip, self._frozen = mesh, train.clip, False
        config = deepspeed_config(worker)
        groups = _groups_for_deepspeed(mesh)
        options = {"config_dict_or_path": config, "data_parallel_group": mesh.data.group}
        making = deepspeed.zero.Init(**options, mpu=groups) if self.stage else device
        with making, zero.partitioned_among_holders(mesh):
            self.model = build()
        self.model.place(device)
        constants = self.model.constants().items()
        self._constants = {name: tensor.detach().float().flatten() for name, tensor in constants}
        self._names: dict[Any, str] = {p: name for name, p in self.model.stored_weights().items()}
        declared = self.model.arch.weights
        self._holders = {p: mesh.holders(declared[name]) for p, name in self._names.items()}
        self._optimizer = make_optimizer(self.model, train, frozen_at_first)
        group_of = {p: group for group in self._optimizer.param_groups for p in group["params"]}
        for parameter, group in group_of.items():
            if group["late"]:  # zeros and not None, since ZeRO waits for every gradient
                parameter.register_hook(lambda grad: grad * 0 if self._frozen else grad)
        self._engine, self._zero, *_ = deepspeed.initialize(
            model=self.model,
            optimizer=self._optimizer,
            config=config,
            mpu=groups,
            dist_init_required=False,
        )
        self._grad_scaler = self._engine.torch_autocast_z0_gradscaler  # fp16 at ZeRO 0 has one
        if self.stage:
            self._patch_zero()
        elif mesh.data.size == 1:
            _skip_lone_all_reduce(self._engine)
        elif mesh.experts.size > 1:
            _all_reduce_among_holders(self._engine, self._holders, mesh)
        self._located = {p: self._locate(p, name) for p, name in self._names.items()}
        self._prepare_optimizer(group_of)

    def _patch_zero(self) -> None:
        declared = self.model.arch.weights
        for parameter, name in self._names.items():
            parameter.ds_persist = self.stage < 3 or not declared[name].is_freed
        self._gatherer = zero.Gatherer(self._holders)
        zero.Reducer(self._zero, self._mesh, once_a_step=self.stage == 1)
        zero.use_norm(self._zero, lambda: self._measure(zero.gradients(self._zero)))
        zero.wait_on_the_device(self._zero)

    def _locate(self, parameter: Any, name: str) -> tuple[Tensor, Located]:
        """The fp32 tensor in which the optimizer updates a parameter, and its place there."""
        master, offset, count, start = parameter, 0, parameter.numel(), 0
        if self.stage:
            group, offset, count = self._zero.grad_position[self._zero.get_param_id(parameter)]
            master = self._zero.fp32_partitioned_groups_flat[group]
            start = self._holders[parameter].data.rank * count
        weight = self.model.arch.weights[name].spread_over(self._mesh.experts.size)
        return master, Located(name, weight, slice(offset, offset + count), start)

    def _prepare_optimizer(self, group_of: dict[Any, dict[str, Any]]) -> None:
        """Make its state, so that there is something to load into, and tell it of the layout."""
        optimizer = self._optimizer
        by_master: dict[Tensor, list[Located]] = {}
        for parameter, (master, located) in self._located.items():
            if master not in by_master:
                has_variance = not group_of[parameter]["orthogonal"]
                moments = ("exp_avg", "exp_avg_sq") if has_variance else ("exp_avg",)
                optimizer.state[master] = {name: torch.zeros_like(master) for name in moments}
                optimizer.state[master]["step"] = master.new_zeros(())
            by_master.setdefault(master, []).append(located)
        self._masters = list(by_master)
        if isinstance(optimizer, MatrixOptimizer):
            optimizer.located, optimizer.mesh = by_master, self._mesh
            optimizer.is_sharded, optimizer.device = bool(self.stage), self.device

    def speed_up_rows(self, first: int, peak_lr: float) -> None:
        """Let each table of the vocabulary learn faster from this row on."""
        views = []
        for name, region, tensors in self.pieces():
            weight = self.model.arch.weights[name]
            if weight.has_row_per_piece and name not in self._constants:
                new = region.clip(range(first * weight.size // weight.shape[0], weight.size))
                views.append(tensors["weight"][region.size - new.size :])
        new_rows.speed_up(self._optimizer, views, peak_lr)

    def close(self) -> None:
        """Remove DeepSpeed's hooks, which would keep the weights in memory for good."""
        self._engine.destroy()

    def __call__(self, *arguments: Any) -> Tensor:
        return self._engine(*arguments)

    def update(
        self,
        losses: Sequence[Callable[[], Tensor]],
        tally: Callable[[], Tensor],
        lr: float,
        late_lr: float | None,
    ) -> tuple[float, Tensor]:
        """One step down the sum of all replicas' `losses`, one for each micro-batch.

        Returns the gradient's norm. If that is not finite, no worker took the step. It also returns
        the sum of all workers' `tally`, a vector in fp64, which comes to the host with the norm.
        The weights that are frozen at first take `late_lr`, which is None while they are.
        """
        self._frozen, self._tally = late_lr is None, tally
        for group in self._optimizer.param_groups:
            group["lr"] = (late_lr or 0.0) if group["late"] else lr
        for number, loss in enumerate(losses, 1):
            self._engine.set_gradient_accumulation_boundary(number == len(losses))
            # DeepSpeed takes the mean over the replicas.
            self._engine.backward(loss() * self._mesh.data.size, scale_wrt_gas=False)
        if not self.stage:
            norm = self._clip_unsharded()
        self._engine.step()
        if self.stage:
            self._gatherer.weights_changed()
            norm = float(self._engine.get_global_grad_norm())
        return norm, self._tallied

    def _measure(self, grads: dict[Any, Tensor]) -> float:
        """The norm of the whole gradient. This is the one point where a step waits for a GPU."""
        own = [grad for parameter, grad in grads.items() if self._is_first_holder(parameter)]
        square = _squared_norm(own) if own else torch.zeros((), device=self.device)
        values = torch.cat([square.double().view(1), self._tally()])
        dist.all_reduce(values)
        values = values.cpu()
        self._tallied = values[1:]
        return float(values[0].sqrt().float())

    def _is_first_holder(self, parameter: Tensor) -> bool:
        """False where an earlier worker has the same gradient."""
        if not self.stage and self._holders[parameter].data.rank:
            return False
        return not self._mesh.tensor.rank or self._located[parameter][1].weight.is_split

    def _clip_unsharded(self) -> float:
        """At ZeRO 0, DeepSpeed neither reports the norm nor skips a broken step."""
        grads = {p: p.grad for p in self.model.parameters() if p.grad is not None}
        if self._grad_scaler:
            own = torch.stack([grad.sum() for grad in grads.values()]).sum()
            anywhere = self._mesh.experts.total(self._mesh.tensor.sum(own))
            next(iter(grads.values())).add_(0 * anywhere)  # so that all workers see an overflow
            self._grad_scaler.unscale_(self._optimizer)
        norm = self._measure(grads)
        if not math.isfinite(norm):
            self.model.zero_grad()
        elif 0 < self._clip < norm:
            torch._foreach_mul_(list(grads.values()), self._clip / (norm + 1e-6))
        return norm

    def pieces(self) -> Iterator[Piece]:
        """The parts of the parameters that this worker updates: at ZeRO 0, all that it holds."""
        tensor = self._mesh.tensor
        for master, (name, _, span, start) in self._located.values():
            weight = self.model.arch.weights[name]
            own = weight.slice(tensor.rank, tensor.size)
            spread = self._mesh.experts if weight.experts else UNSHARED
            size = weight.size // own.period * own.width // spread.size  # its experts' stretch
            count = min(span.stop - span.start, size - start)
            if count > 0:
                moments = {k: t for k, t in self._optimizer.state[master].items() if k != "step"}
                flats = {"weight": master.detach()} | moments
                views = {kind: flat.view(-1)[span][:count] for kind, flat in flats.items()}
                yield Piece(name, Region(own, spread.rank * size + start, count), views)
        for name, flat in self._constants.items():
            yield Piece(name, Region.whole(len(flat)), {"weight": flat})

    def pieces_to_save(self) -> Iterator[Piece]:
        """This worker's part of a checkpoint. Each value is in exactly one worker's part."""
        mesh = self._mesh
        for name, region, tensors in self.pieces():
            weight = self.model.arch.weights[name]
            if mesh.tensor.rank and not weight.is_split:
                continue
            low, high = 0, region.size
            if not self.stage or name in self._constants:  # all hold it, so each writes a part
                rank, workers, _ = mesh.holders(weight).data
                share = math.ceil(region.size / workers)
                low, high = rank * share, min((rank + 1) * share, high)
            if low < high:
                part = Region(region.slice, region.start + low, high - low)
                yield Piece(name, part, {kind: t[low:high] for kind, t in tensors.items()})

    def publish(self) -> None:
        """Give the model the weights that were written into the pieces."""
        for name, tensor in self.model.constants().items():
            tensor.detach().copy_(self._constants[name].view_as(tensor))
        if self.stage:
            self._zero._partition_all_parameters()
            for group in range(len(self._masters)):
                self._zero._reassign_or_swap_out_partitioned_parameters(group)
            self._gatherer.weights_changed()

    @property
    def counters(self) -> dict[str, Any]:
        """The count of updates and the loss scale, for a checkpoint's index."""
        updates = max(int(self._optimizer.state[master]["step"]) for master in self._masters)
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
        for master in self._masters:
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


def _groups_for_deepspeed(mesh: Mesh) -> SimpleNamespace:
    """Its `mpu`. It sees one part of the model as the whole, since the engine takes the norm."""
    return SimpleNamespace(
        get_data_parallel_group=lambda: mesh.data.group,
        get_data_parallel_rank=lambda: mesh.data.rank,
        get_data_parallel_world_size=lambda: mesh.data.size,
        get_model_parallel_group=lambda: None,
        get_model_parallel_rank=lambda: 0,
        get_model_parallel_world_size=lambda: 1,
    )


def _skip_building_shm_op() -> None:
    """Patch DeepSpeed: on a CPU it would spend 40 s building an op that only inference uses."""
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]


def _skip_lone_all_reduce(engine: Any) -> None:
    """Patch DeepSpeed: at ZeRO 0 it would copy every gradient twice, even with one replica."""
    engine.enable_backward_allreduce = False


def _all_reduce_among_holders(engine: Any, holders: dict[Any, Holders], mesh: Mesh) -> None:
    """Patch DeepSpeed: at ZeRO 0 it would mix the gradients of different workers' experts."""

    def reduce(grads: None, elements_per_buffer: int) -> None:
        for each in mesh.of_dense, mesh.of_experts:
            own = [p.grad for p in holders if holders[p] is each and p.grad is not None]
            engine.allreduce_no_retain(own, each.data.group, elements_per_buffer, mesh.data.size)

    engine.buffered_allreduce_fallback = reduce


def _squared_norm(grads: list[Tensor]) -> Tensor:
    if grads[0].is_cpu:  # its norm kernel adds one value after another, and loses digits
        return torch.stack([g.view(-1).dot(g.view(-1)) for g in grads]).sum()
    return torch.nn.utils.get_total_norm(grads).square()


def deepspeed_config(worker: Worker) -> dict[str, Any]:
    """DeepSpeed's configuration for a run's settings."""
    train, precision, device = worker.train, worker.dtype, worker.device
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,  # only DeepSpeed's own statistics use it
        "gradient_clipping": train.clip if worker.stage else 0,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device
    }
    if not worker.stage:
        # Its own half precision takes a stray optimizer step at ZeRO 0; autocast is wrong above it.
        autocast = {"enabled": True, "dtype": str(DTYPES[precision])}
        return config if precision == "fp32" else config | {"torch_autocast": autocast}
    live = worker.sizes.outer + 2 * worker.prefetched if worker.stage == 3 else _UNLIMITED
    sharding: dict[str, Any] = {
        "stage": 3,  # `zero.py` says how it serves for stages 1 and 2
        "overlap_comm": device == "cuda",
        "contiguous_gradients": False,
        "reduce_bucket_size": BUCKET[device],
        "memory_efficient_linear": False,
        "stage3_param_persistence_threshold": 0,
        "stage3_prefetch_bucket_size": worker.prefetched,
        "stage3_max_live_parameters": live,
        "stage3_max_reuse_distance": 0,
    }
    config |= {
        "zero_optimization": sharding,
        "zero_allow_untested_optimizer": True,
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "hysteresis": 1},
    }
    if train.offload:  # PyTorch's fused AdamW serves there too, and needs no compiler
        config["zero_force_ds_cpu_optimizer"] = False
        sharding["offload_optimizer"] = {"device": "cpu", "pin_memory": device == "cuda"}
    return config
