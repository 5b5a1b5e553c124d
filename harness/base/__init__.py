"""Code that every layer shares: suites, runs, errors, files and git."""
