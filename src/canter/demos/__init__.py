"""Demonstrations on disk: finding, reading and writing them, and fitting them to a behaviour."""
