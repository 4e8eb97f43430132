"""Builds a user's environments, and presents every kind of them as a set of lanes.

`factory.EnvFactory` builds one instance from the `env` settings. `opening.open_envs` puts instances
behind an adapter from `host` or `jax`, whose `EnvInfo` describes them. `multiagent` has the
adapters for PettingZoo and Unity.
"""
