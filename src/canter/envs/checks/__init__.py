"""Short trials before a run, which find out how instances of an environment behave."""
