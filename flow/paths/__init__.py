"""Paths from noise to data. `path.py` says what every one must do."""
