"""Stateless formulas that know nothing of networks or settings."""
