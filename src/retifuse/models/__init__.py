"""The model folder: its manifest, its networks on ONNX Runtime, and its training provenance."""
