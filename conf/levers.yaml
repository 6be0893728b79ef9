defaults:
  - run
  - _self_

instances: 32 # paired episodes for each value of each lever
