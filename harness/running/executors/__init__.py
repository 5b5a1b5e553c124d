"""Executors start queued runs, locally or on Slurm. Each run then records its own outcome."""
