"""Each side's copy of the code, its Python, and each run's working directory."""
