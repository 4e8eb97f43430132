"""Adapters for environments that are written in JAX and compile together with the learner."""
