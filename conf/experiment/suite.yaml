# @package _global_
# Three policies for docs/suite.md, one after another. Each leaves a fold out; name task.data.fold for just one.
defaults:
  - override /task: suite

hydra:
  mode: ${sweep_unless:${resume}}
  sweeper:
    params:
      task.data.fold: 0,1,2
trainer:
  max_epochs: ${pick:${task.data.fold},540,640,900} # about an hour on two cores
ppo:
  lr: 1.0e-3
  early_entropy_coef: 0.04 # without it the policy settles on three blueprints within 100 rollouts
  anneal_rollouts: ${trainer.max_epochs}
