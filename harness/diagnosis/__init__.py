"""What changed, what moved and what was not tested: where a reader should look."""
