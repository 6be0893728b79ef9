# A job on each core of this machine. Needs the joblib extra.
defaults:
  - joblib

n_jobs: -1
