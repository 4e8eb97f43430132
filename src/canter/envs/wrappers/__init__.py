"""Canter's own Gymnasium wrappers, and how it inspects and adjusts the user's wrappers."""
