"""What a model's figures mean, in plain words."""

from collections.abc import Mapping
from typing import Any

_WELL_CALIBRATED = 0.05
_FEW = 20


def verdict(metrics: Mapping[str, Any]) -> list[str]:
    unit = f"{metrics.get('by', 'image')}s"
    n, labelled = metrics["n"], metrics["n_labelled"]
    if not labelled:
        return [f"None of the {n} {unit} got a label, so there is nothing to score."]
    whole = f"all {n} {unit}" if labelled == n else f"the {labelled} of {n} {unit} that it labelled"
    sentences = [f"The model is right on {percent(metrics, 'accuracy')} of {whole}."]
    if metrics.get("n_seen_in_training"):
        sentences.append("It was trained on some of these images or patients, so this is no test.")
    if metrics["n_ok"] and metrics["n_uncertain"]:
        sentences.append(
            f"It calls {metrics['n_ok']} of the {n} ok and is right on "
            f"{percent(metrics, 'ok_accuracy')} of those; the others need a person."
        )
    elif not metrics["n_ok"]:
        sentences.append("It is sure of none of them.")
    if metrics.get("referable_sensitivity") is not None:
        sentence = f"It refers {percent(metrics, 'referable_sensitivity')} of referable DR"
        if metrics["referable_specificity"] is not None:
            sentence += f", and clears {percent(metrics, 'referable_specificity')} of the rest"
        sentences.append(f"{sentence}.")
    present = {name: scores for name, scores in metrics["per_class"].items() if scores["n"]}
    weakest = min(present, key=lambda name: present[name]["recall"])
    if len(present) > 1 and (scores := present[weakest])["recall"] < 1:
        found = round(scores["recall"] * scores["n"])
        sentences.append(f"Its weakest class is {weakest}, with {found} of {scores['n']} found.")
    sentences.append(_calibration(metrics))
    if few := [name for name, scores in present.items() if scores["n"] < _FEW]:
        sentences.append(f"With under {_FEW} {unit}, the figures for {', '.join(few)} are rough.")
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
    way = "high" if stated / metrics["n_labelled"] > metrics["accuracy"] else "low"
    return f"Its stated confidence is off by {points}, and mostly too {way}."
