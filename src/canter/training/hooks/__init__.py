"""Hooks, which do everything between iterations: lessons, evaluation, reports and saving."""
