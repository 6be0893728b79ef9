# @package task
data:
  path: null
  dataset: {} # task=custom: a Dataset by _target_, in place of a path
  channels: null # task=custom: first, last or none, where the shape does not tell
  labels: null # task=custom: classes or quantity, where whole numbers could be either
  fold: null # task=suite: 0, 1 or 2 keeps the data sets of that fold out of training and tuning
host: {} # task=custom: an nn.Module by _target_
sites: [block2, block1, block3, block2.act, block3.act] # the first slots.count are used; null finds them
optimizer: # the host's; seeds use Adam
  _target_: torch.optim.Adam
  lr: 0.01
  fused: true
seed_lr: 0.01
schedule: constant # or cosine, down to 0 at the episode's end; the seeds follow it
warmup: 0.0 # the share of the episode over which the rates first rise from 0
judged_by: accuracy # or loss: a classifier's quality is then the percent fall in its loss, as in a Grower
