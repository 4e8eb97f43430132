"""Adapters that present every kind of environment as a set of lanes."""
