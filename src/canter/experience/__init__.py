"""The tape, which stores rollouts, replays and demonstrations in one layout, and its indices."""
