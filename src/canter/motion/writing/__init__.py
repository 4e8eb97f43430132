"""Writes the humanoid's motion as BVH or glTF. `files` is the place to start."""
