"""Bundles of config keys, as Hydra groups."""
