"""Models of how each ML-Agents package loads, feeds and reads an ONNX model.

They are written from the published source of com.unity.ml-agents and com.unity.barracuda, and share
no code with Canter's exporter.
"""
