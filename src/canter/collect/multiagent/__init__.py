"""Collecting steps in environments whose agents join, leave and act at different times."""
