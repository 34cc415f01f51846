"""The API's descriptions of models, and its pictures of an uploaded file."""

from pathlib import Path
from typing import Any

from retifuse.errors import RetifuseError
from retifuse.images.encoding import as_data_url
from retifuse.images.reader import read_scans
from retifuse.inference.overlays import explain, frames_of
from retifuse.inference.predictor import Predictor
from retifuse.models.classifier import Classifier
from retifuse.models.description import describe_model
from retifuse.models.folder import CARD_FILE
from retifuse.serving.station.cards import render_card

_SIDE = 1024


def describe(model: Classifier) -> dict[str, Any]:
    path = model.folder / CARD_FILE
    card = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return {
        "modality": model.manifest.preprocessing.modality,
        "classes": model.classes,
        "severities": list(map(model.tasks[0].severity, model.classes)),
        "tasks": [task.model_dump() for task in model.tasks],
        "facts": describe_model(model.manifest),
        "card": card,
        "card_html": render_card(card),
    }


def pictures(path: Path) -> list[str]:
    scans = read_scans(path, min_side=_SIDE)
    return [as_data_url(frame, _SIDE) for scan in scans for frame in scan.frames]


def heatmap(predictor: Predictor, path: Path, frame: int, label: str) -> str:
    frames = list(frames_of(predictor, path, _SIDE))
    if frame > len(frames) or label not in frames[frame - 1][0].classes:
        raise RetifuseError(f"The file has no frame {frame}, or the model has no class {label!r}.")
    model, pixels, shown = frames[frame - 1]
    return as_data_url(explain(model, pixels, label, shown).overlay(), _SIDE)
