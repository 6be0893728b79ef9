# @package _global_
defaults:
  - fashion_mnist
  - _self_

task:
  name: custom
  loader: esper.tasks.custom.load
  sites: null
