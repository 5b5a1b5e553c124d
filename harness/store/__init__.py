"""Stored runs: their manifests, their tags, and the only writer of their status."""
