"""A model's manifest in words, for the shell, the page and the reports."""

from retifuse.models.manifest import Manifest, Outcomes
from retifuse.tasks import Task


def describe_model(manifest: Manifest) -> dict[str, str]:
    provenance, calibration, (main, *further) = (
        manifest.provenance,
        manifest.calibration,
        manifest.tasks,
    )
    height, width, _ = manifest.preprocessing.shape
    folds = provenance.recipe.get("split", {}).get("folds")
    facts = {
        "Recipe": manifest.name,
        "Classes": ", ".join(main.classes),
        "Action": _action_rule(main),
        **{f"Task {task.name}": _further_task(task) for task in further},
        "Input": f"{manifest.preprocessing.modality}, {width} x {height} pixels",
        "Streams": ", ".join(manifest.streams),
        "Pretrained weights": "; ".join(f"{k}: {v}" for k, v in provenance.backbone_files.items()),
        "Ensemble": f"the mean of {folds} networks, one from each fold" if folds else "",
        "Parameters": f"{manifest.parameters:,}",
        "Runs in": f"{'int8' if manifest.int8.used else 'float32'}: {manifest.int8.reason}",
        "Trained on": ", ".join(f"{n} {name}" for name, n in provenance.training_images.items()),
        "Started from": provenance.started_from,
        "Calibration": "none; `retifuse calibrate` adds it",
    }
    if calibration.aims:
        limits = main.thresholds
        facts["Calibration"] = (
            f"temperature {main.temperature:.2f}, from {calibration.images} images"
        )
        facts["Uncertain"] = (
            f"below p = {limits.confidence:.2f}, for {calibration.aims.error_rate:.0%} errors"
        )
        if main.has_referral_cutoff:
            target = f"{calibration.aims.sensitivity:.0%} sensitivity"
            facts["Referable"] = f"from p = {limits.referable:.2g}, for {target}"
    facts |= describe_outcomes(manifest) | {
        "Checks": ", ".join(manifest.checks),
        "Notes": " ".join(calibration.notes),
        "Terms": " ".join(provenance.terms),
        "Made with": ", ".join(f"{name} {number}" for name, number in provenance.versions.items()),
        "Format": str(manifest.format_version),
    }
    return {title: text for title, text in facts.items() if text}


def describe_outcomes(manifest: Manifest) -> dict[str, str]:
    """Describe the results on the calibration images before and after the last calibration."""
    calibration = manifest.calibration
    stages = {"Before calibration": calibration.before, "After calibration": calibration.after}
    is_screening = any(task.is_screening for task in manifest.tasks)
    return {title: _outcomes(counts, is_screening) for title, counts in stages.items() if counts}


def _outcomes(counts: Outcomes, is_screening: bool) -> str:
    def share(part: int, whole: int) -> str:
        return f"{part / whole:.1%} ({part} of {whole})" if whole else "undefined"

    ok = f"ok {share(counts.ok, counts.to_refer + counts.others)}"
    missed, cleared = share(counts.missed, counts.to_refer), share(counts.cleared, counts.others)
    return f"missed share {missed}, cleared share {cleared}, {ok}" if is_screening else ok


def _further_task(task: Task) -> str:
    kind = task.kind if task.kind == "binary" else f"{task.kind} ({', '.join(task.classes)})"
    return kind if task.kind == "segmentation" else f"{kind}; {_action_rule(task)}"


def _action_rule(task: Task) -> str:
    if not task.is_screening:
        return "none, as no class is known to be normal; set one with --classes and --refer-from"
    finding = task.name if task.kind == "binary" else " or ".join(task.referred)
    limits = task.thresholds
    return f"refer {finding} from p = {limits.referable:.2g}; clear below p = {limits.clear:.2g}"
