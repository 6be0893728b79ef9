# The heuristic at the settings usual in the field.
defaults:
  - heuristic
  - _self_

start_step: 5
patience: 3
min_gain: 0.5
max_live: 1
last_steps: 5
at_once: []
