"""Choosing where and in what precision to train."""

import copy
import hashlib
import json
import platform
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from retifuse.errors import RetifuseError
from retifuse.files import write_json
from retifuse.networks.network import Network
from retifuse.progress import log
from retifuse.training import distributed
from retifuse.training.batches import TrainingData

Precision = Literal["float32", "bfloat16", "float16"]

Module = TypeVar("Module", bound=nn.Module)
_WORTHWHILE_SPEEDUP = 1.4


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision

    def autocast(self) -> torch.autocast:
        if self.precision == "float32":
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.device.type, getattr(torch, self.precision))

    def pinned(self, tensor: Tensor) -> Tensor:
        """Return the tensor in memory from which a GPU copies quickly."""
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # a new thread would use the first GPU
            return tensor.pin_memory()

    def place(self, module: Module) -> Module:
        module.to(self.device)
        if self.device.type != "mps":  # whose backward pass mishandles channels-last weights
            module.to(memory_format=torch.channels_last)
        return module


def pick_device(name: str | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [kind for kind, is_there in present.items() if is_there] + ["cpu"]
    usable += [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if name and name not in usable:
        raise RetifuseError(f"There is no device {name!r} here. Choose from: {', '.join(usable)}.")
    return torch.device(name or usable[0])


def choose_hardware(
    device: torch.device, asked: Precision | Literal["auto"], network: Network, data: TrainingData
) -> Hardware:
    trial_batch = torch.from_numpy(data.inputs[data.train[:16]])
    precision = pick_precision(device, network, trial_batch) if asked == "auto" else asked
    precision = distributed.gather(precision)[0]
    validation = f", validating on {len(data.val)}" if len(data.val) else ""
    log.info("Training on %d images%s; %s in %s", len(data.train), validation, device, precision)
    return Hardware(device, precision)


def pick_precision(device: torch.device, network: Network, batch: Tensor) -> Precision:
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bfloat16" if native else "float16"
    has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if has_bfloat16 and _bfloat16_pays(network, batch) else "float32"


def _bfloat16_pays(network: Network, batch: Tensor) -> bool:
    """Time both precisions, since bfloat16 is faster for only some networks on a CPU.

    The result is cached, so that repeating a run with the same seed uses the same precision.
    """
    subject = f"{platform.node()} {torch.__version__} {batch.shape} {network}"
    name = hashlib.sha256(subject.encode()).hexdigest()[:32]
    verdict = Path(torch.hub.get_dir()) / "retifuse" / f"{name}.json"
    if verdict.exists():
        return bool(json.loads(verdict.read_bytes()))
    full, mixed = (Hardware(batch.device, precision) for precision in ("float32", "bfloat16"))
    trial = full.place(copy.deepcopy(network))
    pays = _step_seconds(trial, batch, full) > _WORTHWHILE_SPEEDUP * _step_seconds(
        trial, batch, mixed
    )
    with suppress(OSError):  # a read-only home
        write_json(verdict, pays)
    return pays


def _step_seconds(network: Network, batch: Tensor, hardware: Hardware) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        with hardware.autocast():
            output = network(batch).logits[0]
        output.sum().backward()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
