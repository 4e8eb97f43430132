"""Curricula, which choose the start state or the reset options of each training episode."""
