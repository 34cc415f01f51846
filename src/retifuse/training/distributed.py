"""The processes that `torchrun` or `accelerate launch` started; without either, just this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from retifuse.arrays import Indices
from retifuse.progress import quietly

T = TypeVar("T")
_TIMEOUT = timedelta(hours=24)  # the others wait while rank zero decodes every image


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_rank_zero() -> bool:
    """Only that process writes to the run."""
    return rank() == 0


@contextmanager
def process_group(device: torch.device) -> Iterator[torch.device]:
    """Yields this process's own device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    try:
        with nullcontext() if is_rank_zero() else quietly():
            yield device
    finally:
        dist.destroy_process_group()


def gather(own: T) -> list[T]:
    """Every process's value, in order of rank. It returns once all have called it."""
    values = [own] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, own)
    return values


def barrier() -> None:
    gather(None)


def broadcast_buffers(module: nn.Module) -> None:
    """Gives all processes the batch norm statistics that rank zero saves."""
    for buffer in module.buffers() if world_size() > 1 else ():
        dist.broadcast(buffer, 0)


def own_part(rows: Indices) -> Indices:
    """Return this process's share of the rows. Each row goes to exactly one process."""
    return rows[rank() :: world_size()]


def synchronised(module: nn.Module) -> nn.Module:
    """Averages the gradients in each backward pass, and lets batch norm see the whole batch."""
    if world_size() == 1:
        return module
    return _SynchronisedModule(module, find_unused_parameters=True)


class _SynchronisedModule(nn.parallel.DistributedDataParallel):
    def forward(self, *inputs: Any, **options: Any) -> Any:
        with _SharedBatchNorm():
            return super().forward(*inputs, **options)  # type: ignore[no-untyped-call]


class _SharedBatchNorm(TorchFunctionMode):
    """PyTorch's SyncBatchNorm needs GPUs, and drops the activation of timm's fused layers."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_learning = func is functional.batch_norm and (kwargs or {}).get("training")
        return (_batch_norm if is_learning else func)(*args, **kwargs or {})


def _batch_norm(
    inputs: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: Any
) -> Tensor:
    values = inputs.float().movedim(1, -1)
    flat = values.flatten(0, -2)
    own = torch.stack([flat.sum(0), flat.square().sum(0), flat.new_full(flat.shape[1:], len(flat))])
    sums, squares, count = all_reduce(own)  # type: ignore[no-untyped-call]
    mean = sums / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), options["momentum"])
        running_var.lerp_((variance * count / (count - 1)).detach(), options["momentum"])
    values = (values - mean) * torch.rsqrt(variance + options["eps"])
    if options["weight"] is not None:
        values = values * options["weight"] + options["bias"]
    normalised: Tensor = values.movedim(-1, 1)
    return normalised.to(inputs.dtype)
