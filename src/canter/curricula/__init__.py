"""Choosing how each episode begins."""
