defaults:
  - three
  - _self_

count: 1
