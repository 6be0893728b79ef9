# Only the op, the slot and the blueprint are chosen.
blueprints: null
blend: add
dwell: 1
seed_lr: 1
alpha_target: 1
tempo: 5
