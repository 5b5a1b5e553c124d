"""What to run, the copy of the code that runs, and seeing each run to its end."""
