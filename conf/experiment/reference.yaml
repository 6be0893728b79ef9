# @package _global_
# The policies of docs/results.md.
env:
  group_size: 4 # twice as many instances in a rollout
trainer:
  max_epochs: 80
ppo:
  anneal_rollouts: 80
