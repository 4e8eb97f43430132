"""Executors, which decide how collecting and learning are scheduled."""
