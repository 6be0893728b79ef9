defaults:
  - base
  - _self_

name: mnist1d
loader: esper.tasks.mnist1d.Mnist1d
sites: [block2, block1, block3, block2.conv, block3.conv]
