# @package _global_
defaults:
  - base
  - _self_

task:
  name: fashion_mnist
  loader: esper.tasks.fashion_mnist.load
  optimizer:
    lr: 0.003 # at 0.01 BatchNorm's averages lag so far that accuracy swings by 10 points a step
  seed_lr: 0.003
env:
  num_envs: 16
  batches_per_step: 8
trainer:
  max_epochs: 10
summary_instances: 16
