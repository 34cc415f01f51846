"""Fitting temperatures, thresholds and input checks on labelled images."""
