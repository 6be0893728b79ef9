"""PPO on Lightning."""
