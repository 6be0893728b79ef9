defaults:
  - run
  - _self_

control: fixed # or heuristic; or teacher, for a policy's warm start
episodes: 5248 # at least as many as the policy trains on
