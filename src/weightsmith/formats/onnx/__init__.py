"""ONNX files: exported, passed through one step per module, and run against the model."""
