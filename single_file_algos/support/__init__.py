"""Flags, envs, logs and files for the scripts. Nothing here decides what is learned."""
