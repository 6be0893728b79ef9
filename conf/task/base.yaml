# @package task
data:
  path: null
sites: [block2, block1, block3, block2.act, block3.act] # the first slots.count are used; null finds them
optimizer: # the host's; seeds use Adam
  _target_: torch.optim.Adam
  lr: 0.01
  fused: true
seed_lr: 0.01
