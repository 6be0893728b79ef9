# The defaults of esper.grow.
defaults:
  - run
  - override task: custom
  - _self_

task:
  optimizer:
    lr: 0.001
  seed_lr: 0.002
slots:
  at_most: true
env:
  num_envs: 1
  group_size: 1
  workers: 1
  engine: loop
  batches_per_step: null
  validation_examples: 2048
  host_grad_clip: null
