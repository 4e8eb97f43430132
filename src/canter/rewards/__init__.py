"""Reward streams, added to a batch when it is read."""
