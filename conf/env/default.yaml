num_envs: 64 # episodes in a rollout, over all processes
group_size: 8 # envs that share an instance and serve as each other's baseline
episode_length: 25
batches_per_step: 12 # null: a full pass
batch_size: 64
validation_examples: 256 # at each step; the last step, or null, uses all

engine: auto # the first of compiled, fused and loop that suits the host; see docs/engines.md
workers: auto # threads of the compiled engine, or single-threaded processes of the others
precision: auto # bfloat16 for fused image hosts on processors that have it, else float32
device: cpu

param_budget: null # null: the host's size, and at least 10,000
freeze_host: false
host_grad_clip: 5.0
seed_grad_clip: 5.0
isolation: full # partial and none let 10 % and all of an unblended seed's gradient into the host
output_penalty: 0.15 # on an unblended seed's squared output
governor_factor: 3.0 # roll back a loss this many times both the entry loss and the recent ones

lifecycle:
  min_stay: 2 # steps from GERMINATE to ADVANCE, at dwell 1
  min_gradient_health: 0.5 # the share of minibatches with a gradient norm between the next two
  vanishing_norm: 1.0e-7
  exploding_norm: 1.0e+5
  unstable_fit: -0.25 # a seed whose seed_fit ever falls below this may not blend at tempo 3
  fade_steps: 3
  embargo_steps: 2
  ramp: linear # or sigmoid, cosine
