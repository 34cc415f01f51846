"""The `retifuse` command: thin calls of the Python functions."""
