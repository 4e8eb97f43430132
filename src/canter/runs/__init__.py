"""Reads and writes the run folder and its files, as plain data."""
