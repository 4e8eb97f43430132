"""Adapters for single-agent environments that run in Python, outside compiled code."""
