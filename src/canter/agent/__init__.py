"""A trained policy for users: acting with it, its file, a run's result, and checked export."""
