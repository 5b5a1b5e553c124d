"""Bugs and harmless changes for `benchmark.lockstep`, as text edits of real training code."""
