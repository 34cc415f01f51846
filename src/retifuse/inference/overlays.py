"""Heat maps: where a model finds its evidence, by the cheapest method that its network allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np

from retifuse.images.encoding import at_most
from retifuse.images.pixels import is_colour, to_rgb
from retifuse.images.preprocess import prepare_picture
from retifuse.images.reader import Source, read_scans
from retifuse.images.scan import Pixels
from retifuse.images.window import Window
from retifuse.inference.lesions import lesion_heatmap
from retifuse.inference.occlusion import Evidence, Map, find_evidence, on_detail, sides_of
from retifuse.inference.postprocessing import task_result
from retifuse.inference.predictor import Predictor
from retifuse.models.classifier import Classifier, Outputs, softmax

LARGEST_SIDE = 2048
_PANEL_SIDE = 512
_OPACITY = 0.5
_CLEAR_EVIDENCE = 3  # in log odds; a class activation map with no stronger cell stays faint


@dataclass(frozen=True)
class Heatmap:
    picture: Pixels  # the original, shrunk if it is larger than LARGEST_SIDE
    values: Map  # from 0 to 1, for each of its pixels
    streams: list[tuple[str, float, Map]]  # of a fused model: backbone, share of the decision, map

    @classmethod
    def of(cls, model: Classifier, evidence: Evidence, window: Window, frame: Pixels) -> "Heatmap":
        picture = at_most(frame, LARGEST_SIDE)
        whole, *maps = (
            window.put_back(values, *picture.shape[1::-1])
            for values in (evidence.whole, *evidence.by_stream)
        )
        streams = zip(model.manifest.streams, evidence.shares, maps, strict=False)
        return cls(picture, whole, list(streams))

    def overlay(self) -> Pixels:
        return _overlay(self.picture, self.values)

    def stream_panels(self) -> Pixels:
        small, panels = at_most(self.picture, _PANEL_SIDE), []
        for name, share, values in self.streams:
            panel = _overlay(small, cast(Map, cv2.resize(values, small.shape[1::-1])))
            panel = np.pad(panel, ((28, 0), (2, 2), (0, 0)), constant_values=255)
            cv2.putText(panel, f"{share:.0%} {name}", (4, 19), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0,))
            panels.append(panel)
        return np.hstack(panels)


def explain(model: Classifier, frame: Pixels, label: str, shown: Pixels | None = None) -> Heatmap:
    """Return the heat map for the label of `frame`. `shown` is the same picture, but larger."""
    prepared = prepare_picture(frame, model.manifest.preprocessing)
    evidence = evidence_for(model, prepared.pixels, model.run([prepared.pixels])[0], label)
    return Heatmap.of(model, evidence, prepared.window, frame if shown is None else shown)


def frames_of(
    predictor: Predictor, source: Source, side: int
) -> Iterator[tuple[Classifier, Pixels, Pixels]]:
    """Yield each frame's model, the frame as predicted, and a copy large enough for `side`."""
    for at, scan in enumerate(predictor.read(source)):
        if scan.frames:
            is_reduced = max(scan.frames[0].shape[:2]) < min(side, max(scan.size))
            large = read_scans(source, min_side=side * 2 // 3)[at] if is_reduced else scan
            model = predictor.model_for(scan)
            yield from ((model, *pair) for pair in zip(scan.frames, large.frames, strict=True))


def evidence_for(model: Classifier, pixels: Pixels, outputs: Outputs, label: str) -> Evidence:
    """Return evidence from the lesion maps, the class activation maps, or else occlusion."""
    if model.segmentation:
        pairs = zip(model.tasks, outputs.logits, strict=False)
        risks = [
            float(head.risk(softmax(values, head.temperature)))
            for head, values in pairs
            if head.referred
        ]
        return Evidence(lesion_heatmap(outputs.map_probabilities(), max(risks, default=1)), [], [])
    at, label = _finding_to_show(model, outputs, label)
    if outputs.class_maps is None:
        return find_evidence(model.runtime, model.manifest, pixels, label, at)
    task, logits = model.tasks[at], outputs.logits[at]
    favours, opposes = sides_of(label, task)
    if label in task.normal:  # for a normal result, show the evidence of disease
        favours, opposes = opposes, favours
    weights = softmax(np.where(favours, logits, -np.inf)) - softmax(
        np.where(opposes, logits, -np.inf)
    )
    start = sum(map(len, outputs.logits[:at]))
    cells = np.tensordot(weights, outputs.class_maps[start : start + len(logits)], 1)
    cells = (cells - max(0, cells.min())) / task.temperature
    settings = model.manifest.preprocessing
    return Evidence(on_detail(cells.astype(np.float32), pixels, settings, _CLEAR_EVIDENCE), [], [])


def _finding_to_show(model: Classifier, outputs: Outputs, label: str) -> tuple[int, str]:
    """Return the task and label to explain: the main one, or one that alone prevents clearing."""
    if label not in model.tasks[0].referred:
        for at, logits in list(enumerate(outputs.logits))[1:]:
            task = model.tasks[at]
            result = task_result(task, softmax(logits, task.temperature))
            if result.finding in ("refer", "review"):
                return at, max(task.referred, key=result.probabilities.__getitem__)
    return 0, label


def _overlay(picture: Pixels, values: Map) -> Pixels:
    """Blend in the map: blue to cyan on an orange photograph, red to yellow on a grey scan."""
    ramp = np.linspace(0, 1, 256)[:, np.newaxis, np.newaxis]
    opacity = _OPACITY * np.clip(2 * ramp - 0.2, 0, 1) * np.ones(3)
    if is_colour(picture):
        colours = np.array([0, 110, 255]) + ramp * [0, 145, 0]
    else:
        colours = np.array([255, 0, 0]) + ramp * [0, 255, 0]
    levels = cv2.convertScaleAbs(values, alpha=255)
    kept, added = (
        cv2.applyColorMap(levels, table.round().astype(np.uint8))
        for table in (255 * (1 - opacity), colours * opacity)
    )
    return cast(Pixels, cv2.add(cv2.multiply(to_rgb(picture), kept, scale=1 / 255), added))
