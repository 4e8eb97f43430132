"""Building the parts of a training job from its settings and its environment."""
