"""Writes and describes what `tests/released` stores. `tests/compatibility` checks against it."""
