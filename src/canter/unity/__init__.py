"""Unity ML-Agents' formats, as plain data."""
