_target_: esper.controllers.heuristic.heuristic
start_step: 1
patience: 1 # germinate after this many steps in a row that each gain under min_gain points
min_gain: 3.0
max_live: 3
hold: 2 # steps in HOLDING before the verdict
last_steps: 8 # nothing germinates this close to the end
first_slot: 1.0 # 0 is the earliest, 1 the latest; the rotation goes backwards from there
at_once: [width, input] # these slots germinate from step 0 on, plateau or not: late, they are worth much less
# From step 1 on, nothing germinates past either of these shares of the validation loss before training.
min_train_loss: 0.0 # the host already fits its training data
max_gap: null # validation loss less training loss: the host overfits
# The rotation; any others on offer follow these.
blueprints: [widen, input_conv, curve, short_conv, short_conv, mixer, mixer, conv_light, mlp_small, mlp_small, lora_large]
blend: add
dwell: 1
seed_lr: 1
alpha_target: 1
tempo: 3
