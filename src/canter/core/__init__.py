"""Types and helpers that every layer shares: spaces, records, errors, seeds and device means."""
