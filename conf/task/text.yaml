# @package _global_
defaults:
  - base
  - _self_

task:
  name: text
  loader: esper.tasks.text.Text
  sites: [blocks.1, blocks.0, blocks.2, blocks.1.attention, blocks.2.attention]
env:
  num_envs: 16
  batch_size: 16
  batches_per_step: 6
  validation_examples: 32
trainer:
  max_epochs: 8
summary_instances: 16
