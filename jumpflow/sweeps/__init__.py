"""Grids of experiments: their points, running them, and their state."""
