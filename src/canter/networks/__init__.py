"""From a raw observation to a distribution over actions, or to a value."""
