"""Files to pixels with patient, eye and frame; the preprocessing of each modality."""
