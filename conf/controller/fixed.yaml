_target_: esper.controllers.schedule.fixed_schedule
seeds:
  - { step: 0, slot: -1, blueprint: [widen, widen_small, conv_small, mlp_small] } # the first that fits
