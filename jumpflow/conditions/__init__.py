"""Conditions: columns of the data that reach the network as floats, and not as tokens."""
