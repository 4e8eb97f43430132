"""Learning from failure, by asking what a step would have earned had the goal been another."""
