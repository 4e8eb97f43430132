"""Running training jobs: one loop, one trainer, and the executors and hooks around them."""
