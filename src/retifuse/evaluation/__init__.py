"""Scoring a model on the labelled images that it has not seen."""
