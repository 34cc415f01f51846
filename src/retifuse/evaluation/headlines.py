"""The main figures in words, for the shell and the reports."""

from collections.abc import Mapping
from typing import Any


def with_interval(value: float | None, interval: list[float] | None) -> str:
    if value is None:
        return "undefined"
    bounds = f" ({interval[0]:z.3f} to {interval[1]:z.3f})" if interval else ""
    return f"{value:z.3f}{bounds}"


HEADLINES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "macro_auc": "Macro ROC AUC",
    "quadratic_kappa": "Quadratic kappa",
    "stage_balanced_accuracy": "Balanced accuracy in three classes",
    "referable_sensitivity": "Referable DR: sensitivity",
    "referable_specificity": "Referable DR: specificity",
    "referable_auc": "Referable DR: ROC AUC",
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
    """The main figures in words, for the shell and the report."""
    return {
        title: with_interval(metrics[key], metrics["intervals"][key])
        for key, title in titles.items()
        if key in metrics
    }
