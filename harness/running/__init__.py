"""Schedule runs, execute them locally or on Slurm, and record their outcomes."""
