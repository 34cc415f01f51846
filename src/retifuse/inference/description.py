"""A model's manifest in words, for the shell and the page."""

from retifuse.datasets.classes import DR_GRADES
from retifuse.inference.manifest import Manifest


def describe_model(manifest: Manifest) -> dict[str, str]:
    origin, fit, limits = manifest.provenance, manifest.calibration, manifest.thresholds
    height, width, _ = manifest.preprocessing.shape
    facts = {
        "Recipe": origin.recipe["name"],
        "Classes": ", ".join(manifest.classes),
        "Input": f"{manifest.preprocessing.modality}, {width} x {height} pixels",
        "Streams": ", ".join(manifest.streams),
        "Parameters": f"{manifest.parameters:,}",
        "Runs in": f"{'int8' if manifest.int8.used else 'float32'}: {manifest.int8.reason}",
        "Trained on": ", ".join(f"{n} {name}" for name, n in origin.training_images.items()),
        "Started from": origin.started_from,
        "Calibration": "none; `retifuse calibrate` adds it",
    }
    if fit.aims:
        facts["Calibration"] = f"temperature {fit.temperature:.2f}, from {fit.images} images"
        facts["Uncertain"] = (
            f"below p = {limits.confidence:.2f}, for {fit.aims.error_rate:.0%} errors"
        )
    if fit.aims and manifest.classes == DR_GRADES:
        aim = f"{fit.aims.sensitivity:.0%} sensitivity"
        facts["Referable"] = f"from p = {limits.referable:.2f}, for {aim}"
    facts |= {
        "Checks": ", ".join(manifest.checks),
        "Notes": " ".join(fit.notes),
        "Terms": " ".join(origin.terms),
        "Made with": ", ".join(f"{name} {number}" for name, number in origin.versions.items()),
        "Format": str(manifest.format_version),
    }
    return {title: text for title, text in facts.items() if text}
