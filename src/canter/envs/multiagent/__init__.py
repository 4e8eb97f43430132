"""Adapters for environments with many agents: Unity and PettingZoo."""
