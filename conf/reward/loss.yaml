defaults:
  - contribution
  - _self_

function: esper.env.rewards.loss
