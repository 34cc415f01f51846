"""Prediction: from inputs to rows, actions, overlays and DICOM reports."""
