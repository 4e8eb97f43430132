"""Clips of the humanoid, the animations that they come from, and loading one from a file."""
