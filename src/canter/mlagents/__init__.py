"""`canter unity`: the flags, trainer files and results of Unity's `mlagents-learn`."""
