"""Converts a policy to an ONNX model, with one export rule for each class of layer."""
