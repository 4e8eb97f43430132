"""The parts of `compare_commits.py`: what is trained, how, and how two results are compared."""
