# Needs the submitit extra. Add hydra.launcher.partition=NAME.
defaults:
  - submitit_slurm

cpus_per_task: 4
mem_gb: 8
timeout_min: 240
