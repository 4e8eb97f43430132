"""Importing the models of Stable-Baselines3 (SB3), and the hyperparameters of its RL Zoo."""
