# @package _global_
# A whole run in seconds.
env:
  num_envs: 4
  group_size: 2
  episode_length: 8
  batches_per_step: 2
  workers: 1
trainer:
  max_epochs: 2
summary_instances: 2
