# @package _global_
defaults:
  - fashion_mnist
  - _self_

task:
  name: cifar10
  loader: esper.tasks.cifar10.load
