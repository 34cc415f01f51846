"""A model's figures in words, for the shell and the reports."""

from collections.abc import Mapping, Sequence
from typing import Any

_WELL_CALIBRATED = 0.05
_FEW = 20

CLEARING = {
    "missed_share": "Missed share (cleared, of those to refer)",
    "cleared_share": "Cleared share (of the others)",
    "normal_cleared_share": "Cleared share of those with no finding",
}
LABELS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "macro_auc": "Macro ROC AUC",
    "quadratic_kappa": "Quadratic kappa",
    "stage_balanced_accuracy": "Balanced accuracy in three classes",
    "referable_sensitivity": "Referable: sensitivity",
    "referable_specificity": "Referable: specificity",
    "referable_auc": "Referable: ROC AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "auc": "ROC AUC",
    "ok_accuracy": "Accuracy of the ok answers",
}
CALIBRATION = {
    "calibration_error": "Calibration error",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "brier": "Brier score",
}
HEADLINES = CLEARING | LABELS | CALIBRATION
SCREENING = {
    "sensitivity": "Sensitivity of the action",
    "specificity": "Specificity of the action",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "referral_rate": "Referral rate",
}
PIXELS = {"aupr": "Pixel AUPR", "dice": "Dice"}
SHORT_TITLES = (
    HEADLINES
    | PIXELS
    | {
        "missed_share": "Missed share",
        "cleared_share": "Cleared share",
        "normal_cleared_share": "Cleared share, no finding",
    }
)
_REDUNDANT_IF_BINARY = ("balanced_accuracy", "macro_f1", "macro_auc")


def with_interval(value: float | None, interval: Sequence[float] | None) -> str:
    if value is None:
        return "undefined"
    bounds = f" ({interval[0]:z.3f} to {interval[1]:z.3f})" if interval else ""
    return f"{value:z.3f}{bounds}"


def p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def headlines(metrics: Mapping[str, Any], titles: Mapping[str, str] = HEADLINES) -> dict[str, str]:
    """Return each metric that applies to a model or task, formatted with its interval."""
    hidden = {*_REDUNDANT_IF_BINARY} if "auc" in metrics else set()
    if "n_others" in metrics and not metrics["n_to_refer"] + metrics["n_others"]:
        hidden |= {*CLEARING}
    if "n_others" in metrics and metrics.get("n_normal") == metrics["n_others"]:
        hidden.add("normal_cleared_share")
    if "confusion_matrix" in metrics and metrics["accuracy"] is None:
        hidden |= {*LABELS, *CALIBRATION}
    if "kind" in metrics:  # `ok` applies only to the main task's label
        hidden.add("ok_accuracy")
    return {
        title: with_interval(metrics[key], metrics["intervals"][key])
        for key, title in titles.items()
        if key in metrics and key not in hidden
    }


def difference_title(metric: str) -> str:
    """`tasks.dme.auc` becomes `dme: ROC AUC`."""
    rest, _, key = metric.rpartition(".")
    task, _, of_class = f".{rest}".partition(".per_class.")
    prefix = f"{task.removeprefix('.tasks.')}: " if task.startswith(".tasks.") else ""
    return prefix + SHORT_TITLES[key] + f" of {of_class}" * bool(of_class)


def difference_rows(differences: Sequence[Mapping[str, Any]]) -> list[dict[str, object]]:
    return [
        {
            "models": f"{row['model']} minus {row['reference']}",
            "metric": difference_title(row["metric"]),
            "n": row["n"],
            "difference": with_interval(row["difference"], [row["low"], row["high"]]),
            "p": p_value(row["p"]),
            "test": row["test"],
        }
        for row in differences
    ]


def verdict(metrics: Mapping[str, Any]) -> list[str]:
    unit = f"{metrics.get('by', 'image')}s"
    n, sentences = metrics["n"], [*_about_clearing(metrics, unit), *_about_further_tasks(metrics)]
    if metrics.get("n_seen_in_training"):
        sentences.append(
            "It was trained on some of these images or patients, so this is not a test."
        )
    if not metrics["n_labelled"]:
        return [*sentences, f"None of the {n} {unit} got a label."]
    if metrics["accuracy"] is None:
        unscored = f"None of the {n} {unit} has both a truth and a label for the main task."
        return [*sentences, unscored]
    scored = sum(map(sum, metrics["confusion_matrix"]))
    whole = f"all {n} {unit}" if scored == n else f"the {scored} {unit} with a truth and a label"
    sentences.append(f"The model's label is right on {percent(metrics, 'accuracy')} of {whole}.")
    if metrics["ok_accuracy"] is not None and metrics["n_uncertain"]:
        sentences.append(
            f"It calls {metrics['n_ok']} of the {n} ok and is right on "
            f"{percent(metrics, 'ok_accuracy')} of those."
        )
    elif not metrics["n_ok"]:
        sentences.append("It is sure of none of them.")
    present = {name: scores for name, scores in metrics["per_class"].items() if scores["n"]}
    weakest = min(present, key=lambda name: present[name]["recall"])
    if len(present) > 1 and (scores := present[weakest])["recall"] < 1:
        found = round(scores["recall"] * scores["n"])
        sentences.append(f"Its weakest class is {weakest}, with {found} of {scores['n']} found.")
    sentences.append(_about_calibration(metrics))
    if few := _rare_classes(metrics):
        sentences.append(
            f"With under {_FEW} {unit}, the figures for {', '.join(few)} are imprecise."
        )
    return sentences


def paired_verdict(
    models: Mapping[str, Mapping[str, Any]], differences: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Describe the differences in the missed share, the cleared share and one AUC."""
    first, *others = models
    n, unit = models[first]["n"], models[first]["by"]
    sentences = [f"Each model was scored on the same {n} {unit}s."]
    if any(metrics["n_seen_in_training"] for metrics in models.values()):
        sentences.append("A model was trained on some of them, so this is not a test.")
    for name in others:
        rows = {row["metric"]: row for row in differences if row["model"] == name}
        aucs = [key for key in ("referable_auc", "auc", "macro_auc") if key in rows]
        for key in filter(rows.__contains__, ("missed_share", "cleared_share", *aucs[:1])):
            row = rows[key]
            is_significant = row["p"] < 0.05 and row["low"] * row["high"] > 0
            direction = "higher" if row["difference"] > 0 else "lower"
            finding = f"which is {direction}" if is_significant else "with no clear difference"
            p = p_value(row["p"]) if row["p"] < 0.001 else f"= {p_value(row['p'])}"
            sentences.append(
                f"{SHORT_TITLES[key].replace(':', '')}: {row['reference_value']:.3f} for {first} "
                f"and {row['value']:.3f} for {name}, {finding} (p {p})."
            )
    if few := _rare_classes(models[first]):
        sentences.append(
            f"There are under {_FEW} {unit}s of {', '.join(few)}, so the intervals and p-values "
            "for them are imprecise."
        )
    return sentences


def _rare_classes(metrics: Mapping[str, Any]) -> list[str]:
    return [name for name, scores in metrics["per_class"].items() if 0 < scores["n"] < _FEW]


def percent(metrics: Mapping[str, Any], key: str) -> str:
    bounds = metrics["intervals"][key]
    return f"{metrics[key]:.1%}" + (f" ({bounds[0]:.1%} to {bounds[1]:.1%})" if bounds else "")


def _about_clearing(metrics: Mapping[str, Any], unit: str) -> list[str]:
    sentences = []
    if metrics["n_to_refer"]:
        sentences.append(
            f"Of the {metrics['n_to_refer']} {unit} that need referral, the model clears "
            f"{metrics['n_missed']}: it misses {percent(metrics, 'missed_share')}."
        )
    if metrics["n_others"]:
        sentences.append(
            f"Of the {metrics['n_others']} {unit} that need no referral, it clears "
            f"{metrics['n_cleared']}, or {percent(metrics, 'cleared_share')}."
        )
    return sentences


def _about_calibration(metrics: Mapping[str, Any]) -> str:
    error, bands = metrics["calibration_error"], metrics["reliability"]
    points = f"{100 * error:.1f} points on average"
    if error <= _WELL_CALIBRATED:
        return f"Its stated confidence is close to how often it is right: off by {points}."
    if not (metrics["intervals"]["calibration_error"] or [0])[0]:
        return f"Its stated confidence is off by {points}, which chance alone could explain."
    excess = sum(band["n"] * (band["confidence"] - band["accuracy"]) for band in bands)
    direction = "high" if excess > 0 else "low"
    return f"Its stated confidence is off by {points}, and mostly too {direction}."


def _about_further_tasks(metrics: Mapping[str, Any]) -> list[str]:
    sentences = []
    for name, task in list(metrics["tasks"].items())[1:]:
        if task["kind"] == "segmentation":
            scored = [(k, v["aupr"]) for k, v in task["per_class"].items() if v["aupr"] is not None]
            if areas := ", ".join(f"{area:.2f} for {lesion}" for lesion, area in scored):
                sentences.append(f"Its pixel AUPR is {areas}.")
        elif task["n_to_refer"]:
            sentences.append(
                f"Of the {task['n_to_refer']} to refer for {name}, it clears {task['n_missed']}."
            )
    return sentences
