"""Recipes, the training loop and export, in PyTorch."""
