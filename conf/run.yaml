defaults:
  - _self_
  - outputs
  - env: default
  - actions: all
  - slots: three
  - reward: contribution
  - policy: default
  - ppo: default
  - controller: tamiyo
  - callbacks: default
  - logger: offline
  - trainer: default
  - task: mnist1d # late, so that a task can size the run
  - experiment: null
  - debug: null

seed: 0
imports: [] # modules to import first, such as one that registers your own blueprints
resume: null # a checkpoint to continue from, in its own run's folder
start_from: null # a policy to train further in a new run: a file, or tamiyo
mix: [] # more envs to train on in turn, each given by its overrides
summary_instances: 128 # fresh instances in the closing comparison
