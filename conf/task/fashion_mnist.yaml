# @package _global_
defaults:
  - base
  - _self_

task:
  name: fashion_mnist
  loader: esper.tasks.fashion_mnist.load
env:
  num_envs: 16
  batches_per_step: 8
trainer:
  max_epochs: 16
summary_instances: 16
