"""Readers for each log format. `common.py` lists the formats and the types that readers return."""
