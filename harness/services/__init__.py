"""GitHub, and tracking in Weights & Biases."""
