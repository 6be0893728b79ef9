# Needs the ray extra. Joins the cluster at RAY_ADDRESS, or else starts Ray on this machine.
defaults:
  - ray

ray:
  init:
    include_dashboard: false
  remote:
    num_cpus: 1
