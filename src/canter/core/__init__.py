"""What every layer shares: spaces, records, errors, seeds and means over devices."""
