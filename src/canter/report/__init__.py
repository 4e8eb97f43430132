"""`canter report`: draws runs as one HTML page. Nothing that a run names is imported or run."""
