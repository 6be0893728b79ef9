# @package _global_
# docs/suite.md describes it. Fetch its data first, with `make suite`.
defaults:
  - base
  - _self_

task:
  name: suite
  loader: esper.tasks.suite.task.Suite
  sites: null # each host has its own: the width, the input, then blocks
  # At the base file's 0.01, each host and its seeds learn at the rate tuned for it; other values scale that.
  schedule: cosine
  warmup: 0.05
env:
  batches_per_step: 24
  group_size: 4
summary_instances: 68
