"""Plumbing for the scripts. Nothing here decides what is learned."""
