# @package _global_
env:
  episode_length: 150
policy:
  lstm_size: 512
