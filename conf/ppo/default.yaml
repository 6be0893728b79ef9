gamma: 0.995
gae_lambda: 0.95
clip: 0.2
lr: 1.0e-3
anneal: false # lower the learning rate linearly to zero over trainer.max_epochs
epochs: 4
minibatches: 2
target_kl: 0.05 # the update stops at the first minibatch above it
value_coef: 0.5
entropy_coef: 0.01
max_grad_norm: 1.0
