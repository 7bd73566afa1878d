"""Presets of config keys, as Hydra groups."""
