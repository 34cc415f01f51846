"""From a network's outputs to a label, a status and an action."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from retifuse.arrays import Floats
from retifuse.inference.predictions import Action, Prediction, TaskResult
from retifuse.models.classifier import Classifier, Outputs, softmax
from retifuse.models.input_check import Verdict
from retifuse.tasks import Task

OUT_OF_DISTRIBUTION = "this retina is unlike each class that the model knows"
# With this risk and this many lesions, even an ungradable picture is referred.
_OBVIOUS_RISK, _OBVIOUS_LESIONS = 0.8, 3


def decide_action(findings: Iterable[Action | None], *, is_in_doubt: bool) -> Action | None:
    """Combine the actions of the parts of a picture, volume, eye or patient into one.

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


def with_doubt(row: Prediction, doubt: str) -> Prediction:
    """Return the row as it stands if `doubt` forbids clearing it."""
    if row.action != "clear":
        return row
    action = decide_action([row.action], is_in_doubt=True)
    reason = "; ".join(filter(None, [row.reason, doubt]))
    return replace(row, action=action, status="uncertain", reason=reason)


def needs_network(model: Classifier, verdict: Verdict) -> bool:
    """Return whether to run the network. One that finds lesions also gets ungradable retinas."""
    return not verdict.rejection or (verdict.is_retina and model.segmentation is not None)


def postprocess(
    model: Classifier, row: Prediction, verdict: Verdict, outputs: Outputs | None
) -> Prediction:
    """Fill in the results, status and action of a row that has only its case."""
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
        if results[0].risk < _OBVIOUS_RISK or sum(outputs.counts.values()) < _OBVIOUS_LESIONS:
            return rejected
        flags += ("the picture is too poor for an exact grade, but shows obvious lesions",)
    if model.ood and outputs.distance is not None:
        row = replace(row, ood_score=(score := outputs.distance / float(model.ood.threshold)))
        flags += (OUT_OF_DISTRIBUTION,) * (score > 1)
    return with_results(replace(row, flags=flags, counts=outputs.counts), results)


def task_result(task: Task, probabilities: Floats) -> TaskResult:
    by_class = dict(zip(task.classes, probabilities.tolist(), strict=True))
    return TaskResult(task, task.classes[int(task.decide(probabilities))], by_class)


def with_results(row: Prediction, results: Sequence[TaskResult]) -> Prediction:
    """Return the row with these task results, and the status, action and reason they imply."""
    main, *further = results
    task, label, by_class = main.task, main.label, main.probabilities
    doubts, referable = list(row.flags), None
    if by_class[label] < task.thresholds.confidence:
        runner_up = max((name for name in task.classes if name != label), key=by_class.__getitem__)
        doubts.append(f"it could also be {runner_up} (p = {by_class[runner_up]:.2f})")
    if task.has_referral_cutoff:
        referable = main.finding == "refer"
        if referable != (label in task.referred):
            doubts.append(f"the grade is {label}, yet referable disease has p = {main.risk:.2f}")
    elif main.finding == "refer" and label not in task.referred:
        doubts.append(f"the label is {label}, yet disease has p = {main.risk:.2f}")
    found = [
        f"{finding_name(result)} is found (p = {result.risk:.2f})"
        for result in further
        if result.finding == "refer"
    ]
    # Any label of a task without a normal class may be a disease.
    unknown = [result for result in results if not result.task.normal]
    action = decide_action(
        (result.finding for result in results), is_in_doubt=bool(row.flags or unknown)
    )
    # Another disease makes the main label uncertain, unless that label is referable itself.
    is_sure = not doubts and (referable or not found)
    open_findings = [
        f"{finding_name(result)} is not ruled out (p = {result.risk:.2f})"
        for result in results
        if result.finding == action == "review"
    ]
    if action == "review":
        open_findings += [
            f"the task {result.task.name!r} has no normal class" for result in unknown
        ]
    return replace(
        row,
        results={result.task.name: result for result in results},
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
