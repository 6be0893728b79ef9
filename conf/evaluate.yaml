defaults:
  - run
  - _self_

# A file, a folder of runs, or a list of them; tamiyo for the policy that ships.
# null is that one too, except on the suite, which comes with a policy for each fold.
checkpoint: null
instances: 256
pool: held_out # or validation, scored on validation data, for choosing between policies
# null: all that the task allows, of none, random, plateau, heuristic, fixed, largest, static, search, wider, matched
# and width_sweep.
controls: null
tuned_dir: null # a folder of esper.tune's results, in place of conf/tuned
