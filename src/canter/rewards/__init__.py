"""Reward streams: the environment's reward and learned ones, computed when a batch is read."""
