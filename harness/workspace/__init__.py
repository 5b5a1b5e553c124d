"""Each version's copy of the code, its Python environment, and each run's working directory."""
