"""Searching for good settings: `canter tune` and `canter.tune`."""
