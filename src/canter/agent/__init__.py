"""A trained policy in a user's hands: load, act, evaluate, film, export."""
