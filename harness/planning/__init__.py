"""Which runs are reused, repeated or started. Pure functions of specs and records."""
