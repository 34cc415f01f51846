"""The training loop of one stage.

Every random choice is seeded by the stage, epoch and step, so a resumed run takes exactly the
steps that an unbroken one would.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from retifuse.datasets.duplicates import Indices
from retifuse.errors import RetifuseError
from retifuse.progress import Meter, log
from retifuse.training import checkpoints
from retifuse.training.checkpoints import Position
from retifuse.training.hardware import Hardware
from retifuse.training.recipe import TrainingSettings
from retifuse.training.schedules import learning_rate

SECONDS_BETWEEN_CHECKPOINTS = 180  # within an epoch; each epoch's end has one too
_FLIP_AXES = {"vertical": 1, "horizontal": 2}


@dataclass(frozen=True, kw_only=True)
class Examples:
    inputs: NDArray[Any]  # images or features, mapped from disk
    targets: Indices
    train: Indices
    val: Indices


@dataclass(frozen=True, kw_only=True)
class Stage:
    number: int
    name: str
    module: nn.Module
    examples: Examples


def batches(rows: Indices, size: int) -> list[Indices]:
    """Nearly equal batches of at most `size`, but never of one, which batch norm cannot take."""
    return np.array_split(rows, max(1, min(math.ceil(len(rows) / size), len(rows) // 2)))


@torch.no_grad()
def infer(
    module: nn.Module, inputs: NDArray[Any], rows: Indices, batch_size: int, hardware: Hardware
) -> Iterator[tuple[Indices, Tensor]]:
    module.eval()
    for batch in batches(rows, batch_size):
        with hardware.autocast():
            outputs = module(torch.from_numpy(inputs[batch]).to(hardware.device))
        yield batch, outputs.float().cpu()


class Trainer:
    def __init__(
        self, stage: Stage, settings: TrainingSettings, hardware: Hardware, folder: Path
    ) -> None:
        self.stage, self.settings, self.hardware = stage, settings, hardware
        self.module = hardware.place(stage.module)
        self.checkpoint = folder / f"stage-{stage.number}.safetensors"
        self.best = folder / f"stage-{stage.number}-best.safetensors"
        self.position = checkpoints.read_position(self.checkpoint)
        self.steps = len(batches(stage.examples.train, settings.batch_size))
        self.optimizer = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[settings.optimizer](
            self.module.parameters(), weight_decay=settings.weight_decay, fused=True
        )
        self.scaler = torch.GradScaler("cuda", enabled=hardware.precision == "float16")
        self.saved_at = time.monotonic()

    def run(self) -> list[dict[str, Any]]:
        """Train on from the checkpoint; leave the chosen weights in the module."""
        if self.checkpoint.exists():
            checkpoints.load_checkpoint(self.checkpoint, self.module, self.optimizer, self.scaler)
        epochs = self.settings.epochs
        done = self.position.epoch * self.steps + self.position.step
        with Meter(self.stage.name, epochs * self.steps, done=done) as meter:
            while self.position.epoch < epochs:
                meter.title = f"{self.stage.name}, epoch {self.position.epoch + 1} of {epochs}"
                self._train_epoch(meter)
                self._close_epoch()
        if self.settings.keep == "best":
            checkpoints.load_weights(self.best, self.module)
        self.optimizer.zero_grad()
        return self.position.history

    def _train_epoch(self, meter: Meter) -> None:
        position = self.position
        order = self._random().permutation(self.stage.examples.train)
        self.module.train()
        for batch in batches(order, self.settings.batch_size)[position.step :]:
            started = time.monotonic()
            self.train_step(batch)
            position.step += 1
            position.seconds += time.monotonic() - started
            meter.advance()
            is_due = time.monotonic() - self.saved_at > SECONDS_BETWEEN_CHECKPOINTS
            if is_due and position.step < self.steps:
                self._save()

    def train_step(self, batch: Indices) -> None:
        examples, position, device = self.stage.examples, self.position, self.hardware.device
        random = self._random(position.step + 1)
        torch.manual_seed(int(random.integers(2**63)))
        inputs = examples.inputs[batch]
        for flip in self.settings.flips if inputs.ndim == 4 else ():
            chosen = random.random(len(batch)) < 0.5
            inputs[chosen] = np.flip(inputs[chosen], _FLIP_AXES[flip])
        targets = torch.from_numpy(examples.targets[batch]).to(device)

        self.optimizer.param_groups[0]["lr"] = self._rate(position.step)
        self.optimizer.zero_grad()
        with self.hardware.autocast():
            logits = self.module(torch.from_numpy(inputs).to(device))
            loss = functional.cross_entropy(logits, targets)
        self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        position.loss_sum += self._finite(loss.item()) * len(batch)
        position.correct += int((logits.argmax(1) == targets).sum())

    def _close_epoch(self) -> None:
        examples, position = self.stage.examples, self.position
        outputs = infer(
            self.module, examples.inputs, examples.val, self.settings.batch_size, self.hardware
        )
        logits = torch.cat([output for _, output in outputs])
        targets = torch.from_numpy(examples.targets[examples.val])
        record: dict[str, Any] = {
            "stage": self.stage.name,
            "epoch": position.epoch + 1,
            "learning_rate": self._rate(0),
            "train_loss": position.loss_sum / len(examples.train),
            "train_accuracy": position.correct / len(examples.train),
            "val_loss": self._finite(functional.cross_entropy(logits, targets).item()),
            "val_accuracy": (logits.argmax(1) == targets).double().mean().item(),
            "seconds": round(position.seconds, 1),
        }
        is_best = all(record["val_loss"] < past["val_loss"] for past in position.history)
        if self.settings.keep == "best" and is_best:
            checkpoints.save_weights(self.best, self.module)
        self.position = Position(epoch=position.epoch + 1, history=[*position.history, record])
        self._save()
        log.info(
            "%(stage)s, epoch %(epoch)d: rate %(learning_rate).1e, loss %(train_loss).3f, "
            "validation loss %(val_loss).3f and accuracy %(val_accuracy).3f",
            record,
        )

    def _rate(self, step: int) -> float:
        progress = (self.position.epoch + step / self.steps) / self.settings.epochs
        losses = [record["train_loss"] for record in self.position.history]
        return learning_rate(self.settings, progress, losses)

    def _random(self, step: int = 0) -> np.random.Generator:
        seeds = [self.settings.seed, self.stage.number, self.position.epoch, step]
        return np.random.default_rng(seeds)

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise RetifuseError(
                f"The loss of {self.stage.name} became {loss} in epoch {self.position.epoch + 1}. "
                "Start a new run with a lower training.learning_rate."
            )
        return loss

    def _save(self) -> None:
        checkpoints.save_checkpoint(
            self.checkpoint, self.position, self.module, self.optimizer, self.scaler
        )
        self.saved_at = time.monotonic()
