defaults:
  - run
  - _self_

checkpoint: null # a policy of your own; with neither it nor controller=, the one that ships
env:
  num_envs: 1
  group_size: 1
  workers: 1
  engine: loop # in float32, so that the figures are those of the exported model
