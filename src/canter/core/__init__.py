"""Types and helpers that every package shares: spaces, records, errors, seeds and device means."""
