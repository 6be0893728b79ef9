# @package _global_
# Generated tables and small MLPs, trained as `esper.grow` does by default.
defaults:
  - base
  - _self_

task:
  name: puzzles
  loader: esper.tasks.puzzles.Puzzles
  sites: null # each host has its own: the width, the input, then blocks
  optimizer:
    lr: 0.001
  seed_lr: 0.002
env:
  batches_per_step: 16
  group_size: 4
