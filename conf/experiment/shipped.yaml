# @package _global_
# The policy that ships. Fashion-MNIST is left out, to measure transfer. The text is from Debian's fortunes.
env:
  group_size: 4
mix:
  - slots=five env.num_envs=32
  - task=mnist1d_vectors env.num_envs=32
  - slots=one env.num_envs=32
  - task=text task.data.path=/usr/share/games/fortunes/literature env.num_envs=12 env.batches_per_step=4
trainer:
  max_epochs: 50
ppo:
  anneal_rollouts: 60
summary_instances: 32
