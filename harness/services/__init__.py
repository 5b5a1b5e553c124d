"""Clients for external services: GitHub comments, and tracking in Weights & Biases."""
