"""PPO, PPG, BC and GAIL, each readable top to bottom in one file."""
