"""Turning a policy into ONNX."""
