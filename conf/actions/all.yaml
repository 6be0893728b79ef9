# null leaves a head to the controller; a value turns the head off for every controller.
blueprints: null # or a list of the ones to offer
blend: null # add, multiply, gate
dwell: null # 1, 1.5, 2
seed_lr: null # 0.5, 1, 2
alpha_target: null # 0.5, 0.7, 1
tempo: null # 3, 5, 8
