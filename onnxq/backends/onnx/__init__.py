"""Writing encodings as standard ONNX, and reading them back. It makes no decisions."""
