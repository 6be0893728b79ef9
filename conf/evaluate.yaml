defaults:
  - run
  - _self_

checkpoint: null # a path, a list of paths for several policy seeds, or null for the policy that ships
instances: 256
pool: held_out # or validation, scored on validation data, for choosing between policies
# null: all that the task allows, of none, random, plateau, heuristic, fixed, largest, static, search, wider, matched
# and width_sweep.
controls: null
tuned_dir: null # a folder of esper.tune's results, in place of conf/tuned
