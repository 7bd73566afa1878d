"""Checkpoints: our format, exports, other projects' formats, and the one loader for all of them."""
