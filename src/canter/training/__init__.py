"""Assembles the parts from settings and drives the loop."""
