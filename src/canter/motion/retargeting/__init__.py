"""Turns any human skeleton's motion into the humanoid's. `retarget` is the place to start."""
