defaults:
  - default
  - _self_

heads: {blend: null, dwell: null, seed_lr: null, alpha_target: null, tempo: null}
