"""The adapter for PettingZoo's parallel and turn-based environments."""
