defaults:
  - mnist1d
  - _self_

name: mnist1d_vectors
loader: esper.tasks.mnist1d.Mnist1dVectors
sites: [block2, block1, block3, block2.linear, block3.linear]
