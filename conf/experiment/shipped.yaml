# @package _global_
# The second half of the shipped policy's training, with more hosts that start slowly. Give it `start_from`.
defaults:
  - shipped_start

seed: 1 # for other instances
mix:
  - task=puzzles slots=five
  - >-
    task=suite task.loader=esper.tasks.suite.task.UntunedCnns slots=five task.schedule=constant task.warmup=0
    task.optimizer.lr=0.001 task.seed_lr=0.002 env.batches_per_step=32 env.num_envs=32
  - task=puzzles slots.count=4 task.optimizer.lr=0.003 env.episode_length=20 env.batches_per_step=24
  - >-
    task=suite task.loader=esper.tasks.suite.task.Untuned slots=five task.schedule=constant task.warmup=0
    task.optimizer.lr=0.001 task.seed_lr=0.002 task.judged_by=loss env.episode_length=10 env.batches_per_step=60
  - >-
    task=suite task.loader=esper.tasks.suite.task.UntunedOnFeatures task.schedule=constant task.warmup=0
    task.optimizer.lr=0.001 task.seed_lr=0.002
  - task=puzzles slots=five task.judged_by=loss env.episode_length=12 env.batches_per_step=48
  - >-
    task=suite task.loader=esper.tasks.suite.task.Untuned slots=five task.schedule=constant task.warmup=0
    task.optimizer.lr=0.001 task.seed_lr=0.002 env.batches_per_step=12
  - >-
    task=suite task.loader=esper.tasks.suite.task.OnFeatures slots.count=2 task.judged_by=loss env.episode_length=40
    env.batches_per_step=8
trainer:
  max_epochs: 360
ppo:
  lr: 7.0e-4
  early_entropy_coef: 0.02
