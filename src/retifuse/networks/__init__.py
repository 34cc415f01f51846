"""Streams, fusion and heads, in PyTorch."""
