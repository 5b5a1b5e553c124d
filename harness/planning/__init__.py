"""Decide which runs are reused, repeated or started. These are pure functions, with no I/O."""
