"""Objectives: what training minimises. `objective.py` says what every one must do."""
