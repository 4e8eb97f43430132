"""Choosing opponents from a policy's own past."""
