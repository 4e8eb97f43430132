"""Hindsight experience replay: training on replayed steps as if their goal had been another."""
