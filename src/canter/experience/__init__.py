"""The tape: the one layout in which experience is stored and read."""
