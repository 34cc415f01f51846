"""Fitting a model's temperatures, thresholds and input checks, and storing them in its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from retifuse.arrays import Floats, Indices
from retifuse.calibration.input_check import GATE_TERMS, fit_input_check, open_input_check
from retifuse.calibration.thresholds import ValidationSet, fit_task
from retifuse.datasets.dataset import Case
from retifuse.errors import RetifuseError
from retifuse.images.degrade import degraded
from retifuse.images.pixels import resize
from retifuse.images.scan import Pixels
from retifuse.inference.postprocessing import postprocess
from retifuse.inference.predictions import Prediction
from retifuse.inference.results import median_ood_score
from retifuse.models.classifier import Classifier, Input, Outputs, softmax
from retifuse.models.folder import CLASSES_FILE, write_manifest
from retifuse.models.input_check import CheckResult, Verdict
from retifuse.models.manifest import Calibration, Check, Outcomes, TrustSettings
from retifuse.progress import log
from retifuse.scoring.screening import is_cleared, screening_truth
from retifuse.tasks import Task, classification_tasks

_IMAGES_WITH_COPIES = 250
_COPIES_SHARE = 0.25  # the degraded copies' share of the total weight
_IN_DISTRIBUTION_SHARE = 0.97


@dataclass(frozen=True)
class Observation:
    """The input check's and the network's outputs for an image, or for a degraded copy."""

    check: CheckResult | None
    outputs: Outputs


class Calibrator:
    """Calibrates the model in `folder`, on `count` labelled images that did not train it."""

    def __init__(self, folder: Path, targets: TrustSettings, count: int) -> None:
        self.model, self._targets = Classifier(folder), targets
        self._check = open_input_check(self.model) if targets.gate else self.model.check
        self._copies_every = -(-count // _IMAGES_WITH_COPIES)

    def observe(self, number: int, picture: Input) -> list[Observation]:
        """Run the networks on the picture and, for a sample of pictures, two degraded copies."""
        random, pictures = np.random.default_rng(number), [picture]
        is_normalised = self.model.manifest.preprocessing.normalise
        for _ in range(0 if number % self._copies_every else 2):
            pixels = _degraded(picture.pixels, random, regrade=not is_normalised)
            pictures.append(Input(pixels, _degraded(picture.thumbnail, random, regrade=True)))
        outputs, check = self.model.run([item.pixels for item in pictures]), self._check
        return [
            Observation(
                check.run(item.thumbnail) if check else None,
                replace(output, maps=None, class_maps=None),
            )
            for item, output in zip(pictures, outputs, strict=True)
        ]

    def fit(
        self,
        cases: Sequence[Case],
        images: Sequence[Sequence[Observation]],
        groups: Indices,
        tasks: Sequence[Task],
    ) -> list[Prediction]:
        """Store the fitted tasks and checks, and return the new predictions for these cases."""
        if not cases:
            raise RetifuseError(
                "None of these images can calibrate the model: each is unreadable, a volume, or "
                "not its kind of image. `retifuse predict` gives the reason for each."
            )
        model, notes = self.model, list[str]()
        before = _predictions(model, cases, images)
        changes: dict[str, object] = {"checks": self._fit_checks(images, notes)}
        changes["tasks"] = fitted = self._fit_tasks(cases, images, groups, tasks, notes)
        provenance = model.manifest.provenance
        if self._targets.gate and not provenance.terms:  # those of a starter cover its input check
            changes["provenance"] = provenance.model_copy(update={"terms": (GATE_TERMS,)})
        manifest = model.manifest.model_copy(update=changes)
        write_manifest(model.folder, manifest)
        after = _predictions(Classifier(model.folder), cases, images)
        outcomes = count_outcomes(before, fitted), count_outcomes(after, fitted)
        calibration = Calibration(
            temperature=fitted[0].temperature,
            aims=self._targets,
            images=len(cases),
            before=outcomes[0],
            after=outcomes[1],
            median_ood_score=median_ood_score(after),
            notes=(*notes, *_notes_on_poor_fit(*outcomes, fitted)),
        )
        write_manifest(model.folder, manifest.model_copy(update={"calibration": calibration}))
        for note in calibration.notes:
            log.warning("%s", note)
        name = Classifier(model.folder).name
        return [replace(row, model=name) for row in after]

    def _fit_checks(
        self, images: Sequence[Sequence[Observation]], notes: list[str]
    ) -> tuple[Check, ...]:
        model, results = (
            self.model,
            [[item.check for item in copies if item.check] for copies in images],
        )
        checks = fit_input_check(model, results, notes) if self._targets.gate else []
        if model.ood:
            distances = [
                item.outputs.distance
                for copies in images
                for item in copies
                if item.outputs.distance
            ]
            threshold = np.quantile(distances, _IN_DISTRIBUTION_SHARE) * (1 + 6 / len(distances))
            replace(model.ood, threshold=float(threshold)).save(model.folder / CLASSES_FILE)
            checks.append("classes")
        return tuple(checks)

    def _fit_tasks(
        self,
        cases: Sequence[Case],
        images: Sequence[Sequence[Observation]],
        groups: Indices,
        tasks: Sequence[Task],
        notes: list[str],
    ) -> tuple[Task, ...]:
        """Fit the tasks in turn: an image that one task does not clear cannot be missed later."""
        rows = np.repeat(np.arange(len(images)), [len(copies) for copies in images])
        is_copy = np.r_[False, rows[1:] == rows[:-1]]
        copy_weight = min(
            1, _COPIES_SHARE / (1 - _COPIES_SHARE) * len(images) / max(is_copy.sum(), 1)
        )
        fitted, is_caught = list(tasks), np.zeros(len(rows), bool)
        for at, task in enumerate(classification_tasks(tasks)):
            logits: Floats = np.array(
                [item.outputs.logits[at] for copies in images for item in copies], float
            )
            labels = [cases[row].targets.get(task.name) for row in rows.tolist()]
            known = np.flatnonzero(list(map(bool, labels)))
            if known.size and not (task.is_screening and set(labels).isdisjoint(task.referred)):
                validation = ValidationSet(
                    logits=logits[known],
                    truth=np.array([task.classes.index(label) for label in labels if label]),
                    weights=np.where(is_copy[known], copy_weight, 1.0),
                    groups=groups[rows[known]],
                    sources=np.array([case.source for case in cases])[rows[known]],
                    is_caught=is_caught[known],
                )
                fitted[at] = task = fit_task(
                    task, validation, self._targets, notes, is_main=at == 0
                )
            else:
                lack = "needs referral" if known.size else "has a label"
                notes.append(
                    f"No image {lack} for {task.name}, so its thresholds stay as they were."
                )
            if task.is_screening:
                is_caught |= task.risk(softmax(logits, task.temperature)) >= task.thresholds.clear
        return tuple(fitted)


def _degraded(pixels: Pixels, random: np.random.Generator, *, regrade: bool) -> Pixels:
    worse = degraded(pixels, random, regrade=regrade)
    return resize(worse, *pixels.shape[1::-1]).reshape(pixels.shape)


def _predictions(
    model: Classifier, cases: Sequence[Case], images: Sequence[Sequence[Observation]]
) -> list[Prediction]:
    def verdict(result: CheckResult | None) -> Verdict:
        return model.check.verdict(result) if model.check and result else Verdict()

    return [
        postprocess(model, Prediction(case=case), verdict(original.check), original.outputs)
        for case, (original, *_) in zip(cases, images, strict=True)
    ]


def count_outcomes(rows: Sequence[Prediction], tasks: Sequence[Task]) -> Outcomes:
    """Count outcomes as `evaluate` does. An image with only masks is in neither group."""
    cleared, (to_refer, others) = is_cleared(rows), screening_truth(rows, tasks)
    if not (to_refer | others).any():
        others = ~others
    is_ok = np.array([row.status == "ok" for row in rows])
    return Outcomes(
        to_refer=int(to_refer.sum()),
        missed=int(cleared[to_refer].sum()),
        others=int(others.sum()),
        cleared=int(cleared[others].sum()),
        ok=int(is_ok[to_refer | others].sum()),
    )


def _notes_on_poor_fit(before: Outcomes, after: Outcomes, tasks: Sequence[Task]) -> list[str]:
    problems = []
    if any(task.is_screening for task in tasks) and after.cleared < after.others / 10:
        problems.append(
            f"To miss so few, the model clears only {after.cleared} of the {after.others} images "
            "that need no referral."
        )
    if after.ok < before.ok / 10:
        problems.append(f"It calls {after.ok} of these images ok, and called {before.ok} before.")
    remedy = "The network does not suit these images well enough. Train it on more like them."
    return [" ".join([*problems, remedy])] if problems else []
