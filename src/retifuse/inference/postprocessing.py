"""From a network's outputs to a label, a status and an action."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from retifuse.arrays import Floats
from retifuse.inference.predictions import Action, Prediction, TaskResult
from retifuse.models.classifier import Classifier, Outputs, softmax
from retifuse.models.input_check import Verdict
from retifuse.tasks import Task

OUT_OF_DISTRIBUTION = "this retina is unlike each class that the model knows"
_PLAIN_RISK, _PLAIN_LESIONS = 0.8, 3  # with these, an ungradable picture is referred all the same


def decide_action(findings: Iterable[Action | None], *, is_in_doubt: bool) -> Action | None:
    """The one decision for a picture, a volume, an eye or a patient, from those of its parts.

    `is_in_doubt` stands for anything else that forbids clearing, such as poor quality.
    """
    parts = set(findings)
    if parts <= {"retake"}:
        return "retake"
    if "refer" in parts:
        return "refer"
    if parts <= {None, "retake"}:
        return None
    return "clear" if parts <= {"clear", None} and not is_in_doubt else "review"


def needs_network(model: Classifier, verdict: Verdict) -> bool:
    """A model that finds lesions also looks at ungradable pictures, for plain disease."""
    return not verdict.rejection or (verdict.is_retina and model.segmentation is not None)


def postprocess(
    model: Classifier, row: Prediction, verdict: Verdict, outputs: Outputs | None
) -> Prediction:
    """Completes a row that so far holds its case."""
    row = replace(row, model=model.name, modality=model.modality, quality=verdict.quality)
    rejected = replace(row, status="rejected", reason=verdict.rejection)
    if not (outputs and needs_network(model, verdict)):
        return rejected
    results = [
        task_result(task, softmax(logits, task.temperature))
        for task, logits in zip(model.tasks, outputs.logits, strict=False)
    ]
    flags = verdict.flags
    if verdict.rejection:
        if results[0].risk < _PLAIN_RISK or sum(outputs.counts.values()) < _PLAIN_LESIONS:
            return rejected
        flags += ("the picture is too poor for an exact grade, but shows plain lesions",)
    if model.ood and outputs.distance is not None:
        row = replace(row, ood_score=(score := outputs.distance / float(model.ood.threshold)))
        flags += (OUT_OF_DISTRIBUTION,) * (score > 1)
    return with_results(replace(row, flags=flags, counts=outputs.counts), results)


def task_result(task: Task, probabilities: Floats) -> TaskResult:
    by_class = dict(zip(task.classes, probabilities.tolist(), strict=True))
    return TaskResult(task, task.classes[int(task.decide(probabilities))], by_class)


def with_results(row: Prediction, results: Sequence[TaskResult]) -> Prediction:
    main, *further = results
    task, label, by_class = main.task, main.label, main.probabilities
    doubts, referable = list(row.flags), None
    if by_class[label] < task.thresholds.confidence:
        rival = max((name for name in task.classes if name != label), key=by_class.__getitem__)
        doubts.append(f"it could also be {rival} (p = {by_class[rival]:.2f})")
    if task.has_referral_cutoff:
        referable = main.finding == "refer"
        if referable != (label in task.referred):
            doubts.append(f"the grade is {label}, yet referable disease has p = {main.risk:.2f}")
    elif main.finding == "refer" and label not in task.referred:
        doubts.append(f"the label is {label}, yet disease has p = {main.risk:.2f}")
    found = [
        f"{finding_name(one)} is found (p = {one.risk:.2f})"
        for one in further
        if one.finding == "refer"
    ]
    # Any label of a task without a normal class may be a disease.
    unknown = [one for one in results if not one.task.normal]
    action = decide_action((one.finding for one in results), is_in_doubt=bool(row.flags or unknown))
    # Another disease leaves a referable grade standing, but no other label.
    is_sure = not doubts and (referable or not found)
    open_findings = [
        f"{finding_name(one)} is not ruled out (p = {one.risk:.2f})"
        for one in results
        if one.finding == action == "review"
    ]
    if action == "review":
        open_findings += [f"the task {one.task.name!r} has no normal class" for one in unknown]
    return replace(
        row,
        results={one.task.name: one for one in results},
        status="ok" if is_sure else "uncertain",
        action=action,
        reason="; ".join([*found, *doubts, *open_findings]),
        referable=referable,
    )


def finding_name(result: TaskResult) -> str:
    task = result.task
    if task.kind == "binary":
        return task.name
    return "referable disease" if task.name == "label" else f"referable {task.name}"
