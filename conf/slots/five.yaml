defaults:
  - three
  - _self_

count: 5
