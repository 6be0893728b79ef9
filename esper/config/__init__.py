"""The Hydra config of the commands. Nothing here imports torch, so `--help` and a bad config answer at once."""
