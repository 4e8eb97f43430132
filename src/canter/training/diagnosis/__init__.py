"""Finding out from its metrics whether a run has learned, and what went wrong."""
