# @package _global_
# python -m esper.run -m experiment=optuna
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize # the validation gain
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      env.lifecycle.ramp: choice(linear, sigmoid, cosine)
      ppo.lr: tag(log, interval(3e-4, 6e-3))
      ppo.entropy_coef: tag(log, interval(1e-3, 3e-2))
      ppo.gae_lambda: interval(0.85, 1.0)
