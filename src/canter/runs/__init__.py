"""The run folder and its files, as plain data."""
