"""Reads the skeletons and motions in BVH, glTF, FBX and DeepMimic files."""
