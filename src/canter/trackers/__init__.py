"""Sending runs to Weights & Biases or MLflow, whose clients run in a process of their own."""
