"""The settings schema, and how a user's files, flags and arguments resolve to `Settings`."""
