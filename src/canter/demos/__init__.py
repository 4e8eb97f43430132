"""Finds, reads and writes demonstrations, and converts them to a behaviour's spaces."""
