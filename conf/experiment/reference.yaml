# @package _global_
# The policy of docs/results.md.
warm_start:
  rollouts: 8
env:
  group_size: 4
trainer:
  max_epochs: 20
ppo:
  lr: 1.0e-3
  anneal_rollouts: 20
summary_instances: 32
