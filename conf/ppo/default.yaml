gamma: 0.995
gae_lambda: 0.95
clip: 0.2
lr: 2.5e-3
anneal_rollouts: null # lower the learning rate linearly to zero over this many
epochs: 4
minibatches: 4
target_kl: 0.05 # the update stops at the first minibatch above it
value_coef: 0.5
entropy_coef: 0.005
early_entropy_coef: 0.0 # on top of it at first, and lowered with the square of the learning rate
max_grad_norm: 1.0
