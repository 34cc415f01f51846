"""A stage's whole state in one safetensors file, replaced atomically. No pickle."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from retifuse.errors import readable
from retifuse.files import replacing
from retifuse.models.migrations import migrate_weights

_START_AGAIN = "Delete the run's checkpoint folder, and repeat the command to train anew."


@dataclass
class Position:
    """How far a stage has come."""

    epoch: int = 0  # finished epochs
    step: int = 0  # finished steps of the next one
    loss_sum: float = 0
    correct: int = 0
    unlabelled: int = 0  # images without a label for the main task
    seconds: float = 0
    keys: list[int] = field(default_factory=list)  # this epoch's key pictures, if there are bags
    history: list[dict[str, Any]] = field(default_factory=list)


def save_weights(path: Path, module: nn.Module) -> None:
    _save(path, module.state_dict(), {})


def load_weights(path: Path, module: nn.Module) -> None:
    with readable(path, _START_AGAIN):
        module.load_state_dict(migrate_weights(load_file(path)))


def save_checkpoint(
    path: Path,
    position: Position,
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.GradScaler,
) -> None:
    tensors = {f"module/{name}": tensor for name, tensor in module.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    notes = {"position": asdict(position), "scaler": scaler.state_dict()}
    _save(path, tensors, {key: json.dumps(value) for key, value in notes.items()})


def load_checkpoint(
    path: Path, module: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler
) -> None:
    parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_file(path).items():
        owner, name = key.split("/")
        parts[owner][name] = tensor
    with readable(path, _START_AGAIN):
        module.load_state_dict(migrate_weights(parts.pop("module")))
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    state = {
        # A fused optimiser walks raw memory, so its moments must be laid out like their weights.
        # All are copied: Windows cannot replace a file that is still mapped.
        int(index): {
            name: torch.empty_like(parameters[int(index)]).copy_(tensor)
            if tensor.ndim
            else tensor.clone()
            for name, tensor in moments.items()
        }
        for index, moments in parts.items()
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    if scaler_state := _note(path, "scaler"):
        scaler.load_state_dict(scaler_state)


def read_position(path: Path) -> Position:
    return Position(**_note(path, "position")) if path.exists() else Position()


def _note(path: Path, key: str) -> Any:
    with readable(path, _START_AGAIN), safe_open(path, "pt") as file:
        return json.loads(file.metadata()[key])


def _save(path: Path, tensors: dict[str, Tensor], notes: dict[str, str]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(save(plain, notes or None))
