"""The processes that `torchrun` or `accelerate launch` started; without either, a team of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed, nn

from retifuse.arrays import Indices
from retifuse.progress import log

T = TypeVar("T")
_PATIENCE = timedelta(hours=24)  # the others wait while the leader decodes every image


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_leader() -> bool:
    """Only the leader writes to the run."""
    return rank() == 0


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Yields this process's own device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    level = log.level
    log.setLevel(level if is_leader() else "ERROR")
    try:
        yield device
    finally:
        log.setLevel(level)
        distributed.destroy_process_group()


def gather(own: T) -> list[T]:
    """Every process's value, in order of rank. It returns once all have called it."""
    values = [own] * size()
    if size() > 1:
        distributed.all_gather_object(values, own)
    return values


def wait() -> None:
    gather(None)


def share(rows: Indices) -> Indices:
    """This process's part. The parts neither overlap nor repeat a row to come out even."""
    return rows[rank() :: size()]


def synchronised(module: nn.Module) -> nn.Module:
    """Averages the gradients across the team in each backward pass."""
    return nn.parallel.DistributedDataParallel(module) if size() > 1 else module
