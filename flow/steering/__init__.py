"""Steering a sampler from outside: by a regular expression, and by particles that a reward weighs."""
