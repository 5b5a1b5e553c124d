"""The run store, which keeps each run's manifest and tags. Only it writes a run's status."""
