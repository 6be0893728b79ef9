defaults:
  - run
  - override controller: heuristic
  - _self_

checkpoint: null # a policy to use in place of the controller
env:
  num_envs: 1
  group_size: 1
  workers: 1
