defaults:
  - run
  - _self_

control: fixed # or heuristic, plateau
episodes: 5248 # at least as many as the policy trains on
