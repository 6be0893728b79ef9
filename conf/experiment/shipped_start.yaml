# @package _global_
# The first half of the shipped policy's training. It is on all of the suite, in the many ways that users train.
defaults:
  - override /task: suite
  - override /slots: five

mix:
  - >-
    task=suite task.loader=esper.tasks.suite.task.Untuned slots=five task.schedule=constant task.warmup=0
    task.optimizer.lr=0.001 task.seed_lr=0.002 env.batches_per_step=32
  - >-
    task=suite slots.count=4 task.judged_by=loss env.episode_length=40 env.batches_per_step=12
  - >-
    task=suite task.loader=esper.tasks.suite.task.Untuned slots=five task.schedule=constant task.warmup=0
    task.optimizer.lr=0.001 task.seed_lr=0.002 task.judged_by=loss env.episode_length=10 env.batches_per_step=60
  - >-
    task=suite slots.count=2 task.schedule=constant task.warmup=0 task.optimizer.lr=0.003 task.seed_lr=0.003
    env.episode_length=16 env.batches_per_step=48
  - >-
    task=suite task.loader=esper.tasks.suite.task.Untuned slots=five task.schedule=constant task.warmup=0
    task.optimizer.lr=0.001 task.seed_lr=0.002 env.batches_per_step=6
  - >-
    task=suite task.loader=esper.tasks.suite.task.UntunedOnFeatures task.schedule=constant task.warmup=0
    task.optimizer.lr=0.001 task.seed_lr=0.002
  - >-
    task=suite task.loader=esper.tasks.suite.task.UntunedOnFeatures slots=one task.judged_by=loss
    task.optimizer.lr=0.003 task.seed_lr=0.003 env.episode_length=16 env.batches_per_step=36
policy:
  ignore_features: [train_accuracy, log_train_error] # a Grower is told only the loss
trainer:
  max_epochs: 560
ppo:
  lr: 1.0e-3
  early_entropy_coef: 0.04
  anneal_rollouts: ${trainer.max_epochs}
