"""Policies, critics and their layers: from a raw observation to actions or to a value."""
