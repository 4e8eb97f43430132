"""Sharding a run over devices, and joining the processes of a multi-host run."""
