"""Explain a result: what changed, which other metrics moved, and what was not tested."""
