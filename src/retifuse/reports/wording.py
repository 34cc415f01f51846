"""A model's figures in words, for the shell and the reports."""

from collections.abc import Mapping
from typing import Any

_WELL_CALIBRATED = 0.05
_FEW = 20


def with_interval(value: float | None, interval: list[float] | None) -> str:
    if value is None:
        return "undefined"
    bounds = f" ({interval[0]:z.3f} to {interval[1]:z.3f})" if interval else ""
    return f"{value:z.3f}{bounds}"


CLEARING = {
    "missed_share": "Missed share (cleared, of those to refer)",
    "cleared_share": "Cleared share (of the others)",
}
HEADLINES = {
    **CLEARING,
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
    "calibration_error": "Calibration error",
}
SCREENING = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "referral_rate": "Referral rate",
}


def headlines(metrics: Mapping[str, Any], titles: Mapping[str, str] = HEADLINES) -> dict[str, str]:
    return {
        title: with_interval(metrics[key], metrics["intervals"][key])
        for key, title in titles.items()
        if key in metrics and (key not in CLEARING or metrics["n_to_refer"] + metrics["n_others"])
    }


def verdict(metrics: Mapping[str, Any]) -> list[str]:
    unit = f"{metrics.get('by', 'image')}s"
    n, labelled = metrics["n"], metrics["n_labelled"]
    sentences = _about_clearing(metrics, unit)
    if not labelled:
        return [*sentences, f"None of the {n} {unit} got a label, so there is nothing to score."]
    if metrics["accuracy"] is None:
        return [*sentences, f"None of the {n} {unit} has a label for the model's main task."]
    scored = sum(map(sum, metrics["confusion_matrix"]))
    whole = (
        f"all {n} {unit}" if scored == n else f"the {scored} of {n} {unit} that have both labels"
    )
    sentences.append(f"The model's label is right on {percent(metrics, 'accuracy')} of {whole}.")
    if metrics.get("n_seen_in_training"):
        sentences.append("It was trained on some of these images or patients, so this is no test.")
    if metrics["n_ok"] and metrics["n_uncertain"]:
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
    sentences.append(_calibration(metrics))
    if few := [name for name, scores in present.items() if scores["n"] < _FEW]:
        sentences.append(f"With under {_FEW} {unit}, the figures for {', '.join(few)} are rough.")
    return sentences


def _about_clearing(metrics: Mapping[str, Any], unit: str) -> list[str]:
    sentences = []
    if metrics["n_to_refer"]:
        sentences.append(
            f"Of the {metrics['n_to_refer']} {unit} that need referral, the model clears "
            f"{metrics['n_missed']}: it misses {percent(metrics, 'missed_share')}."
        )
    if metrics["n_others"]:
        sentences.append(
            f"Of the {metrics['n_others']} that need none, it clears {metrics['n_cleared']}, "
            f"or {percent(metrics, 'cleared_share')}."
        )
    return sentences


def percent(metrics: Mapping[str, Any], key: str) -> str:
    bounds = metrics["intervals"][key]
    return f"{metrics[key]:.1%}" + (f" ({bounds[0]:.1%} to {bounds[1]:.1%})" if bounds else "")


def _calibration(metrics: Mapping[str, Any]) -> str:
    gap = metrics["calibration_error"]
    points = f"{100 * gap:.1f} points on average"
    if gap <= _WELL_CALIBRATED:
        return f"Its stated confidence is close to how often it is right: off by {points}."
    stated = sum(band["n"] * band["confidence"] for band in metrics["reliability"])
    way = (
        "high"
        if stated / sum(band["n"] for band in metrics["reliability"]) > metrics["accuracy"]
        else "low"
    )
    return f"Its stated confidence is off by {points}, and mostly too {way}."
